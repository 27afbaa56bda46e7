//! `polyrail lanes`: what would carry traffic to a peer, and why nothing else does.

mod replay;
mod show;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use polyrail::raw::Engine;
use polyrail::{Address, Context, Endpoint, Lanes, Worker};
use polyrail_topology::CpuSet;

use crate::output;
pub use show::protocols;

/// No address is longer.
const MAX_ADDRESS: u64 = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(20);

/// Show the lanes and protocols to a peer, and why each other candidate lost
///
/// The peer is another worker on this machine, unless an option names a different one.
#[derive(clap::Args)]
pub struct Args {
    /// A peer on another machine like this one
    #[arg(long, group = "peer")]
    remote: bool,
    /// The worker whose address is in this file. Nothing is sent to it
    #[arg(long, group = "peer", value_name = "FILE")]
    address: Option<PathBuf>,
    /// Between two machines like the one in this topology file, as `polyrail topo --from` reads it
    #[arg(long, group = "peer", value_name = "FILE")]
    from: Option<PathBuf>,
    /// Write a worker's address to this new file, for --address on another machine
    #[arg(long, group = "peer", value_name = "FILE", conflicts_with_all = ["gpu", "json"])]
    save: Option<PathBuf>,
    /// For the memory of this GPU, counted from 0
    #[arg(long, value_name = "N")]
    gpu: Option<usize>,
    /// With --remote or --from, the GPU that the peer's memory is on [default: the same]
    #[arg(long, value_name = "N", requires = "gpu")]
    peer_gpu: Option<usize>,
    /// With --remote or --from, the process's number on its machine [default: the GPU's, or 0]
    #[arg(long, value_name = "N")]
    rank: Option<usize>,
    /// With --remote or --from, the CPUs that it is bound to, such as 0-7,64-71
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuSet>,
    /// Also list the pairs of devices that lost for a reason already shown
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let imagined = args.remote || args.from.is_some();
    ensure!(
        imagined || (args.rank.is_none() && args.cpus.is_none()),
        "--rank and --cpus need --remote or --from; for a real peer, use taskset and topology.local_rank"
    );
    ensure!(
        imagined || args.peer_gpu.is_none(),
        "--peer-gpu needs --remote or --from, since an address does not say where its GPUs are"
    );
    let lanes = if imagined {
        replay::lanes(&args)?
    } else {
        let context = Context::new()?;
        let mut worker = Engine::new(&context)?;
        if let Some(file) = &args.save {
            return save(file, worker.address()).map(|()| ExitCode::SUCCESS);
        }
        match &args.address {
            Some(file) => worker.lanes_to(&read_address(file)?, args.gpu)?,
            None => to_neighbour(&context, args.gpu)?,
        }
    };
    match args.json {
        true => output::json(&show::json(&lanes))?,
        false => output::line(show::text(&lanes, args.all))?,
    }
    ensure!(!lanes.lanes.is_empty(), "no transport leads to the peer");
    Ok(ExitCode::SUCCESS)
}

fn report(endpoint: &Endpoint, gpu: Option<usize>) -> Result<Lanes> {
    Ok(gpu.map_or_else(|| endpoint.lanes(), |gpu| endpoint.gpu_lanes(gpu))?)
}

/// The lanes that really open to a second worker.
pub fn to_neighbour(context: &Context, gpu: Option<usize>) -> Result<Lanes> {
    let (worker, peer) = (Worker::new(context)?, Worker::new(context)?);
    let endpoint = worker.connect(peer.address())?;
    let _receive = peer.receive(0, 0, vec![0; 0]);
    let (mut send, start) = (endpoint.send_sync(0, ""), Instant::now());
    while !send.is_done() {
        ensure!(
            start.elapsed() < PATIENCE,
            "no lane opened within {PATIENCE:?}"
        );
        worker.progress();
        peer.progress();
    }
    send.wait()?;
    report(&endpoint, gpu)
}

fn read_address(file: &Path) -> Result<Address> {
    let read = || -> Result<Address> {
        let mut bytes = Vec::new();
        File::open(file)?
            .take(MAX_ADDRESS)
            .read_to_end(&mut bytes)?;
        Ok(Address::from_bytes(&bytes)?)
    };
    read().with_context(|| {
        format!(
            "cannot use {}; `polyrail lanes --save` writes one",
            file.display()
        )
    })
}

fn save(file: &Path, address: &Address) -> Result<()> {
    let mut options = fs::OpenOptions::new();
    let opened = options.write(true).create_new(true).mode(0o600).open(file);
    opened
        .and_then(|mut opened| opened.write_all(address.as_bytes()))
        .with_context(|| format!("cannot create {}", file.display()))
}
