//! A soak test's peer, which echoes what it is sent, and the operations that check it.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use fastrand::Rng;
use polyrail::{
    ActiveMessage, ActiveOptions, Address, Atomic, AtomicOp, Context, Done, Endpoint, Permissions,
    RemoteKey, Request, Worker,
};

const LONGEST: usize = 1 << 20;
/// Each region starts with a counter.
const COUNTER: usize = 8;
const ECHO_ID: u32 = 1;
const PATIENCE: Duration = Duration::from_secs(60);

fn write_line(mut stream: impl Write, fields: &[&[u8]]) -> Result<()> {
    Ok(writeln!(stream, "{}", serde_json::to_string(fields)?)?)
}

fn read_line<const N: usize>(mut stream: impl BufRead) -> Result<[Vec<u8>; N]> {
    let mut line = String::new();
    stream.read_line(&mut line)?;
    let fields: Vec<Vec<u8>> = serde_json::from_str(&line).unwrap_or_default();
    fields
        .try_into()
        .ok()
        .context("the other side did not start")
}

/// The peer's whole life. It ends with its parent.
pub fn serve() -> Result<()> {
    let context = Context::new()?;
    let worker = Worker::new(&context)?;
    let shared = context.allocate(COUNTER + LONGEST, Permissions::READ_WRITE)?;
    let private = context.register(vec![0; COUNTER + LONGEST], Permissions::READ_WRITE)?;
    let [parent] = read_line(io::stdin().lock())?;
    let (address, keys) = (
        worker.address().as_bytes(),
        [shared.packed_key(), private.packed_key()],
    );
    write_line(io::stdout(), &[address, &keys[0], &keys[1]])?;
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    });

    let endpoint = worker.connect(&Address::from_bytes(&parent)?)?;
    let (sender, active) = std::sync::mpsc::channel();
    worker.on_message(ECHO_ID, 1, move |message: ActiveMessage| {
        drop(sender.send(message))
    })?;
    loop {
        worker.wait(None);
        let mut served = true;
        while std::mem::take(&mut served) {
            if let Some(message) = worker.claim(0, 0) {
                let room = vec![0; message.info().length];
                let done = message.receive(room).wait()?;
                drop(endpoint.send(done.tag, done.buffer));
                served = true;
            }
            if let Ok(message) = active.try_recv() {
                let tag = u64::from_le_bytes(message.header().try_into()?);
                let room = vec![0; message.length()];
                drop(endpoint.send(tag, message.receive(room).wait()?.buffer));
                served = true;
            }
            while let Some(chunk) = endpoint.take_stream_chunk()? {
                drop(endpoint.send_stream(chunk.to_vec()));
            }
        }
    }
}

pub struct Peer {
    process: Child,
    endpoint: Endpoint,
    /// To allocated and to registered memory, each with its counter's value.
    regions: [(RemoteKey, u64); 2],
    /// Its tags start with its process id, so a dead peer's last echoes match nothing.
    tag: u64,
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Peer {
    pub fn start(worker: &Worker) -> Result<Self> {
        let mut command = crate::perf::meet::copy_of_self(worker.context())?;
        command
            .args(["perf", "--soak-peer"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let mut process = command.spawn().context("cannot start a peer")?;
        write_line(
            process.stdin.as_mut().context("no pipe")?,
            &[worker.address().as_bytes()],
        )?;
        let answer = BufReader::new(process.stdout.take().context("no pipe")?);
        let [address, shared, private] = read_line(answer)?;
        let peer = Self {
            endpoint: worker.connect(&Address::from_bytes(&address)?)?,
            regions: [
                (worker.remote_key(&shared)?, 0),
                (worker.remote_key(&private)?, 0),
            ],
            tag: u64::from(process.id()) << 32,
            process,
        };
        // Only a connected peer's death is noticed.
        peer.end(
            worker,
            peer.endpoint.fetch_atomic(&peer.regions[1].0, 0, add(0)),
        )?;
        Ok(peer)
    }

    /// One random operation. With `kill`, the peer is killed while that is under way.
    pub fn exercise(&mut self, worker: &Worker, random: &mut Rng, kill: bool) -> Result<()> {
        let longest = LONGEST >> random.usize(..20);
        let mut bytes = vec![0; random.usize(1..=longest)];
        random.fill(&mut bytes);
        let (room, region) = (vec![0; bytes.len()], random.usize(..2));
        let (endpoint, key) = (&self.endpoint, &self.regions[region].0);
        self.tag = self.tag >> 32 << 32 | u64::from(random.u32(..));
        let (tag, header) = (self.tag, self.tag.to_le_bytes());
        let (outward, back) = match random.u8(..6) {
            0 => (
                endpoint.send(tag, bytes),
                worker.receive(tag, u64::MAX, room),
            ),
            1 => (
                endpoint.send_sync(tag, bytes),
                worker.receive(tag, u64::MAX, room),
            ),
            2 => (
                endpoint.send_active(ECHO_ID, &header, bytes, ActiveOptions::default()),
                worker.receive(tag, u64::MAX, room),
            ),
            3 => (
                endpoint.send_stream(bytes),
                endpoint.receive_stream_exact(room),
            ),
            4 => {
                let put = endpoint.put(key, COUNTER, bytes);
                worker.fence();
                (put, endpoint.get(key, COUNTER, room))
            }
            _ => {
                let request = endpoint.fetch_atomic(key, 0, add(1));
                self.kill_if(kill, worker, random)?;
                let earlier = self.end(worker, request)?.buffer;
                ensure!(
                    earlier == self.regions[region].1,
                    "an atomic was lost or repeated"
                );
                self.regions[region].1 += 1;
                return Ok(());
            }
        };
        self.kill_if(kill, worker, random)?;
        let (sent, echoed) = (self.end(worker, outward)?, self.end(worker, back)?);
        ensure!(
            sent.buffer == echoed.buffer,
            "{} bytes came back damaged",
            sent.buffer.len()
        );
        Ok(())
    }

    fn kill_if(&mut self, kill: bool, worker: &Worker, random: &mut Rng) -> Result<()> {
        if kill {
            (0..random.usize(..200)).for_each(|_| _ = worker.progress());
            self.process.kill()?;
        }
        Ok(())
    }

    fn end<B: Send>(&self, worker: &Worker, mut request: Request<B>) -> Result<Done<B>> {
        let start = Instant::now();
        while !request.wait_at_most(Duration::from_millis(5)) {
            // A receive is not tied to a peer, so it does not fail with one.
            if let Err(error) = self.endpoint.status() {
                worker.progress();
                return Err(error.into());
            }
            ensure!(
                start.elapsed() < PATIENCE,
                "an operation did not end within {PATIENCE:?}"
            );
        }
        Ok(request.wait().map_err(polyrail::Error::from)?)
    }

    /// Waits for the worker to notice the death, and drops what the peer had still sent.
    pub fn await_failure(&self, worker: &Worker) -> Result<()> {
        let start = Instant::now();
        while self.endpoint.status().is_ok() {
            if start.elapsed() > PATIENCE {
                bail!("a peer's death went unnoticed for {PATIENCE:?}");
            }
            worker.wait(Some(Duration::from_millis(100)));
        }
        while worker.claim(self.tag, u64::MAX << 32).is_some() {}
        Ok(())
    }
}

fn add(amount: u64) -> Atomic {
    Atomic::u64(AtomicOp::Add, amount)
}
