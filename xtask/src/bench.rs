//! `cargo xtask bench`: Polyrail beside UCX and others, as Markdown tables.
//!
//! The speed of a shared machine drifts, so the contenders take turns at each row, and the figure
//! that counts is the median of the ratios within each round. The programs are in `xtask/bench/`.

mod applications;
mod figures;
mod kit;
mod mpi;
mod network;
mod ofi;
mod operations;
mod pair;
mod perftest;
mod plot;
mod rust;
mod sweep;
mod ucp;

pub use kit::find_or_fetch;

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::workspace::Workspace;
use kit::Kit;

/// Measure Polyrail beside UCX 1.22, and print Markdown
#[derive(clap::Args)]
pub struct Args {
    /// The tables to measure
    #[arg(default_values = ["ucp", "operations", "perftest"])]
    tables: Vec<Table>,
    /// Only rows whose names contain all these words, such as 'shm latency'
    #[arg(long, default_value = "", value_name = "WORDS")]
    rows: String,
    /// Runs of each contender on each row
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The length of one run; a sweep's runs take a fifth of it
    #[arg(long, default_value_t = 0.1, value_parser = seconds)]
    seconds: f64,
    /// The bytes of each payload in the table of operations
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    size: u32,
    /// Make every worker thread-safe in the table of operations
    #[arg(long)]
    thread_safe: bool,
    /// The CPUs of the two processes
    #[arg(long, num_args = 2, default_values = ["0", "1"], value_name = "CPU")]
    cpus: Vec<u16>,
    /// The processes of the crowd
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(3..=1024))]
    processes: u16,
    /// An installed UCX [default: $BENCH_UCX, or conda-forge's, fetched with micromamba]
    #[arg(long, value_name = "PREFIX")]
    ucx: Option<PathBuf>,
    /// An installed Open MPI 5 [default: $BENCH_OPENMPI, or conda-forge's]
    #[arg(long, value_name = "PREFIX")]
    openmpi: Option<PathBuf>,
    /// An installed MPICH with both UCX and libfabric [default: $BENCH_MPICH, or conda-forge's]
    #[arg(long, value_name = "PREFIX")]
    mpich: Option<PathBuf>,
    /// An installed libfabric, for the bare program and the ofi module [default: MPICH's]
    #[arg(long, value_name = "PREFIX")]
    libfabric: Option<PathBuf>,
    /// An installed Polyrail to measure, in place of a build of this tree
    #[arg(long, value_name = "PREFIX")]
    polyrail: Option<PathBuf>,
    /// The Cargo profile of that build
    #[arg(long, default_value = "release")]
    profile: String,
    /// Run Polyrail with this variable, such as POLYRAIL_RENDEZVOUS_SCHEME=get
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    set: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Table {
    /// One C program on both libraries, beside tuned UCX and the floor
    Ucp,
    /// The CPU time of each kind of operation, with both ends in one thread
    Operations,
    /// The safe Rust API beside the C one, and an echo service beside tokio's TcpStream
    Rust,
    /// Each kind of call of ucx_perftest, on both libraries
    Perftest,
    /// shm latency with every module loaded, and with shm alone
    Modules,
    /// Memory and latency among many connected processes
    Crowd,
    /// Open MPI over shared memory and MPICH over TCP, beside their own transports
    Mpi,
    /// What applications do through MPI: exchanges, collectives, early messages and datatypes
    Patterns,
    /// MPI while one side computes or sleeps: bursts, a passive target, and overlap
    Overlap,
    /// LAMMPS and HPCC from Debian's packages, which must be installed
    Applications,
    /// The ofi module beside a bare libfabric program, and under MPICH
    Ofi,
    /// tcp from 8 B to 64 MiB, beside a bare socket and tuned UCX
    Tcp,
    /// Several flows over a link that limits each; it needs root and iproute2
    Flows,
    /// The tls module beside plain tcp
    Tls,
    /// 1 B to 64 MiB, with warm and with rewritten buffers, and its plot
    Sweep,
    /// Every table
    All,
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|s| *s > 0.0 && *s <= 60.0);
    seconds.ok_or("expected a number of seconds above 0 and up to 60")
}

fn variable(text: &str) -> Result<String, &'static str> {
    let valid = text.find('=').is_some_and(|at| at > 0);
    (valid.then(|| text.to_owned())).ok_or("expected NAME=VALUE")
}

impl Args {
    fn wants(&self, table: Table) -> bool {
        self.tables.contains(&table) || self.tables.contains(&Table::All)
    }

    fn wants_row(&self, name: &str) -> bool {
        let words = |text: &str| {
            let words = text.split([' ', ',']).filter(|word| !word.is_empty());
            Vec::from_iter(words.map(str::to_lowercase))
        };
        let name = words(name);
        words(&self.rows).iter().all(|word| name.contains(word))
    }
}

/// Measures a table's chosen rows. The Markdown is empty if it has none.
type Measure = fn(&Kit) -> Result<String>;

const TABLES: &[(Table, Measure)] = &[
    (Table::Ucp, ucp::main_table),
    (Table::Operations, operations::table),
    (Table::Rust, rust::tables),
    (Table::Perftest, perftest::table),
    (Table::Modules, ucp::modules_table),
    (Table::Crowd, ucp::crowd_table),
    (Table::Mpi, mpi::point_to_point),
    (Table::Patterns, mpi::patterns),
    (Table::Overlap, mpi::overlap),
    (Table::Applications, applications::table),
    (Table::Ofi, ofi::tables),
    (Table::Tcp, network::tcp_table),
    (Table::Flows, network::flows_table),
    (Table::Tls, network::tls_table),
    (Table::Sweep, sweep::tables),
];

pub fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    ensure!(args.cpus[0] != args.cpus[1], "--cpus needs two CPUs");
    let kit = Kit::gather(workspace, args)?;
    let mut report = heading(&kit)?;
    print!("{report}");
    let (mut measured, mut failures) = (false, 0);
    for (_, measure) in TABLES.iter().filter(|(table, _)| args.wants(*table)) {
        match measure(&kit) {
            Ok(table) => {
                print!("{table}");
                measured |= !table.is_empty();
                report += &table;
                fs::write(kit.folder.join("report.md"), &report)?;
            }
            // The other tables are still worth having.
            Err(error) => {
                eprintln!("error: {error:#}");
                failures += 1;
            }
        }
    }
    let losses = kit.losses.take();
    if !losses.is_empty() {
        let losses = format!("\n### Rows that lose\n\n{losses}");
        print!("{losses}");
        fs::write(kit.folder.join("report.md"), report + &losses)?;
    }
    ensure!(failures == 0, "{failures} of the tables failed");
    ensure!(measured, "no row's name has all the words {:?}", args.rows);
    eprintln!("\nSaved in {}", kit.folder.display());
    Ok(())
}

fn heading(kit: &Kit) -> Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let mut fields = cpus.lines().filter_map(|line| line.split_once(':'));
    let model = fields.find(|(name, _)| name.trim() == "model name");
    let args = kit.args;
    let settings = match args.set.is_empty() {
        true => "its defaults".to_owned(),
        false => format!("`{}`", args.set.join(" ")),
    };
    Ok(format!(
        "{}, CPUs {} and {} of {}, Linux {}. UCX {}. Polyrail with {settings}.\n\
         Each figure is the median of {} rounds; a ratio says how many times faster Polyrail is, \
         with its range.\n",
        model.map_or(std::env::consts::ARCH, |(_, name)| name.trim()),
        args.cpus[0],
        args.cpus[1],
        std::thread::available_parallelism()?,
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        kit.ucx_version()?,
        args.rounds,
    ))
}

/// Every row of the tables that need no MPI runs briefly, on Debian's UCX, with checked data.
pub fn check(workspace: &Workspace) -> Result<()> {
    #[derive(clap::Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }
    let common = "bench --ucx /usr --profile dev --rounds 1 --seconds 0.001 --processes 4";
    for tables in ["ucp operations crowd", "sweep --rows shm,latency,warm"] {
        let words = common.split(' ').chain(tables.split(' '));
        run(
            workspace,
            &<Line as clap::Parser>::try_parse_from(words)?.args,
        )?;
    }
    Ok(())
}
