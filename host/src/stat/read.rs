//! Reading a process's sheets. Nothing in them is trusted.

#![forbid(unsafe_code)]

use super::figures::{FORMAT, Kind, MemoryUse, PEER_STATES, PeerLoad, ROLES, Traffic, WorkerLoad};
use super::sheet::{BEGUN, ENDED, FILE_NAME, PREFIX, PROCESS, ROW_WORDS};
use crate::{Error, ErrorKind, Result};
use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

/// The most of a sheet that is read: enough for 300,000 peers.
const MAX_SHEET: u64 = 128 << 20;
/// A process that was stopped in the middle of a change never ends it, so the last try is taken.
const TRIES: usize = 20;

/// A process's figures at one moment.
#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Its contexts; none if it does not use Polyrail.
    pub contexts: Vec<ContextStat>,
}

/// One context.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct ContextStat {
    pub version: String,
    pub memory: MemoryUse,
    pub modules: Vec<Module>,
    pub workers: Vec<WorkerStat>,
}

/// What became of a module.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct Module {
    pub name: String,
    pub state: String,
    pub path: Option<String>,
    pub reason: String,
}

/// One worker.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct WorkerStat {
    pub id: u64,
    pub since_progress: Duration,
    pub asleep: bool,
    pub load: WorkerLoad,
    pub interfaces: Vec<Interface>,
    pub peers: Vec<PeerStat>,
    pub failures: Vec<Failure>,
}

/// One device of a worker, with the traffic of all the lanes that it ever had.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct Interface {
    pub transport: String,
    pub device: String,
    pub encrypted: bool,
    pub traffic: Traffic,
    pub counters: Vec<Counter>,
}

/// One of a plugin's own counters.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct Counter {
    pub name: String,
    pub help: String,
    pub is_total: bool,
    pub value: u64,
}

/// A remote worker, which all endpoints to it share.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct PeerStat {
    pub id: u64,
    pub state: &'static str,
    pub load: PeerLoad,
    pub lanes: Vec<LaneStat>,
}

/// An open connection.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct LaneStat {
    pub transport: String,
    pub device: String,
    pub remote_device: Option<String>,
    pub encrypted: bool,
    pub role: &'static str,
    pub traffic: Traffic,
}

/// A peer that was lost.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "docs/stat.md describes the fields")]
pub struct Failure {
    pub peer: u64,
    pub age: Duration,
    pub endpoints: u64,
    pub cause: String,
}

impl Snapshot {
    /// Reads a process, which need not be running its code.
    pub fn of(pid: u32) -> Result<Self> {
        let fail = |error: io::Error| match error.kind() {
            // An ending process gives several errors, among them that permission is denied.
            _ if has_ended(pid) => Error::invalid(format!("there is no process {pid}")),
            io::ErrorKind::PermissionDenied => Error::new(
                ErrorKind::AccessDenied,
                format!(
                    "process {pid} is another user's, or has changed its user; run this as root"
                ),
            ),
            _ => Error::system(&format!("cannot read process {pid}"), error),
        };
        let own_pid = pid_in_own_namespace(pid).map_err(fail)?;
        let mut contexts = Vec::new();
        for entry in fs::read_dir(format!("/proc/{pid}/fd")).map_err(fail)? {
            let Some(file) = open_sheet(&entry.map_err(fail)?.path()).map_err(fail)? else {
                continue;
            };
            let words = read_steadily(&file).map_err(fail)?;
            match words.first_chunk::<ROW_WORDS>() {
                // Being made, or a parent's that was inherited.
                Some(heading) if heading[0] == 0 || heading[PROCESS] != own_pid => {}
                Some(heading) if heading[0] != FORMAT => {
                    let text = format!(
                        "process {pid} runs another version of Polyrail; use that version's `polyrail stat`"
                    );
                    return Err(Error::new(ErrorKind::Unsupported, text));
                }
                Some(_) => contexts.extend(Rows::new(&words).context()),
                None => {}
            }
        }
        Ok(Self { contexts })
    }

    /// The workers of every context.
    pub fn workers(&self) -> impl Iterator<Item = &WorkerStat> {
        self.contexts.iter().flat_map(|context| &context.workers)
    }

    /// All that the process has moved by a transport such as `shm`, or a device such as `tcp/eth0`.
    pub fn traffic(&self, name: &str) -> Traffic {
        let (transport, device) = name.split_once('/').unwrap_or((name, ""));
        self.workers()
            .flat_map(|worker| &worker.interfaces)
            .filter(|it| it.transport == transport && (device.is_empty() || it.device == device))
            .fold(Traffic::default(), |sum, it| sum + it.traffic)
    }
}

fn status(pid: u32, key: &str) -> io::Result<Option<String>> {
    let status = fs::read(format!("/proc/{pid}/status"))?;
    let status = String::from_utf8_lossy(&status);
    Ok(status
        .lines()
        .find_map(|line| line.strip_prefix(key))
        .map(str::to_owned))
}

fn pid_in_own_namespace(pid: u32) -> io::Result<u64> {
    let innermost =
        status(pid, "NStgid:")?.and_then(|ids| ids.split_whitespace().next_back()?.parse().ok());
    Ok(innermost.unwrap_or(pid.into()))
}

fn has_ended(pid: u32) -> bool {
    !matches!(status(pid, "VmSize:"), Ok(Some(_)))
}

/// `None` if the descriptor is something else, or has been closed.
fn open_sheet(descriptor: &Path) -> io::Result<Option<File>> {
    use std::os::fd::AsRawFd;
    let name = format!("/memfd:{FILE_NAME} (deleted)");
    let open = || {
        if fs::read_link(descriptor)? != Path::new(&name) {
            return Ok(None);
        }
        // The number may have been used again, and really opening a pipe or a device has effects.
        let pinned = rustix::fs::open(descriptor, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let path = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        let is_sheet = fs::read_link(&path)? == Path::new(&name);
        is_sheet.then(|| File::open(&path)).transpose()
    };
    open().or_else(|error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => Ok(None),
        _ => Err(error),
    })
}

fn read_words(file: &File, length: u64) -> io::Result<Vec<u64>> {
    let mut bytes = vec![0; length.min(file.metadata()?.len()) as usize];
    file.read_exact_at(&mut bytes, 0)?;
    Ok(bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u64::from_ne_bytes)
        .collect())
}

/// Reads a sheet while no row comes or goes.
fn read_steadily(file: &File) -> io::Result<Vec<u64>> {
    let count = |index| Ok::<_, io::Error>(read_words(file, 64)?.get(index).copied());
    for _ in 1..TRIES {
        let (ended, words) = (count(ENDED)?, read_words(file, MAX_SHEET)?);
        if count(BEGUN)? == ended {
            return Ok(words);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    read_words(file, MAX_SHEET)
}

#[derive(Clone, Copy)]
struct Row<'a> {
    serial: u64,
    values: &'a [u64],
}

impl Row<'_> {
    fn from(&self, first: usize) -> impl Iterator<Item = u64> {
        self.values[first..].iter().copied()
    }

    fn word_for(&self, index: usize, words: &[&'static str]) -> &'static str {
        words.get(self.values[index] as usize).unwrap_or(&"unknown")
    }

    fn age(&self, index: usize) -> Duration {
        Duration::from_millis(super::now().saturating_sub(self.values[index]))
    }
}

/// The rows by kind and parent, oldest first.
struct Rows<'a>(FxHashMap<(u8, u64), Vec<Row<'a>>>);

impl<'a> Rows<'a> {
    fn new(words: &'a [u64]) -> Self {
        let mut rows = Vec::from_iter(words.chunks_exact(ROW_WORDS).skip(1));
        rows.sort_by_key(|row| row[0]);
        // Each serial number is then one row's, so that no row is visited twice.
        rows.dedup_by_key(|row| row[0] >> 8);
        let mut sorted = FxHashMap::<_, Vec<_>>::default();
        for row in rows {
            let (serial, values) = (row[0] >> 8, &row[PREFIX..]);
            sorted
                .entry((row[0] as u8, row[1]))
                .or_default()
                .push(Row { serial, values });
        }
        Self(sorted)
    }

    fn under(&self, parent: u64, kind: Kind) -> impl Iterator<Item = Row<'a>> {
        self.0
            .get(&(kind as u8, parent))
            .into_iter()
            .flatten()
            .copied()
    }

    fn text(&self, row: Row<'_>) -> String {
        let mut bytes = Vec::new();
        for piece in self.under(row.serial, Kind::Text) {
            bytes.extend(
                piece
                    .from(1)
                    .flat_map(u64::to_le_bytes)
                    .take(piece.values[0] as usize),
            );
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn context(&self) -> Option<ContextStat> {
        let row = self.under(0, Kind::Context).next()?;
        Some(ContextStat {
            version: self.text(row),
            memory: MemoryUse::from_words(row.from(0)),
            modules: self
                .under(0, Kind::Module)
                .map(|row| self.module(row))
                .collect(),
            workers: self
                .under(0, Kind::Worker)
                .map(|row| self.worker(row))
                .collect(),
        })
    }

    fn module(&self, row: Row<'_>) -> Module {
        let text = self.text(row);
        let mut fields = text.split('\0');
        let [name, state, path, reason] = [(); 4].map(|()| fields.next().unwrap_or("").to_owned());
        let path = Some(path).filter(|path| !path.is_empty());
        Module {
            name,
            state,
            path,
            reason,
        }
    }

    fn counter(&self, row: Row<'_>) -> Counter {
        let text = self.text(row);
        let (name, help) = text.split_once('\0').unwrap_or((&text, ""));
        Counter {
            name: name.to_owned(),
            help: help.to_owned(),
            is_total: row.values[1] != 0,
            value: row.values[0],
        }
    }

    fn worker(&self, row: Row<'_>) -> WorkerStat {
        let mut lanes = FxHashMap::<u64, Vec<LaneStat>>::default();
        let mut interfaces = Vec::new();
        for interface in self.under(row.serial, Kind::Interface) {
            let name = self.text(interface);
            let (transport, device) = name.split_once('/').unwrap_or((&name, ""));
            let encrypted = interface.values[super::figures::IS_ENCRYPTED] != 0;
            let mut total = Traffic::from_words(interface.from(0));
            for lane in self.under(interface.serial, Kind::Lane) {
                let traffic = Traffic::from_words(lane.from(2));
                total = total + traffic;
                lanes.entry(lane.values[0]).or_default().push(LaneStat {
                    transport: transport.to_owned(),
                    device: device.to_owned(),
                    remote_device: Some(self.text(lane)).filter(|name| !name.is_empty()),
                    encrypted,
                    role: lane.word_for(1, &ROLES),
                    traffic,
                });
            }
            interfaces.push(Interface {
                transport: transport.to_owned(),
                device: device.to_owned(),
                encrypted,
                traffic: total,
                counters: Vec::from_iter(
                    self.under(interface.serial, Kind::Counter)
                        .map(|row| self.counter(row)),
                ),
            });
        }
        let peer = |peer: Row<'_>| PeerStat {
            id: peer.values[0],
            state: peer.word_for(1, &PEER_STATES),
            load: PeerLoad::from_words(peer.from(2)),
            lanes: lanes.remove(&peer.serial).unwrap_or_default(),
        };
        let failure = |failure: Row<'_>| Failure {
            peer: failure.values[0],
            age: failure.age(1),
            endpoints: failure.values[2],
            cause: self.text(failure),
        };
        WorkerStat {
            id: row.values[0],
            since_progress: row.age(1),
            asleep: row.values[2] != 0,
            load: WorkerLoad::from_words(row.from(3)),
            interfaces,
            peers: self.under(row.serial, Kind::Peer).map(peer).collect(),
            failures: self.under(row.serial, Kind::Failure).map(failure).collect(),
        }
    }
}
