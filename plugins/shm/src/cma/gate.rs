//! Making a peer's writes by CMA revocable.
//!
//! A write cannot be taken back, so a release must wait for those under way. Each direction of a
//! connection therefore has a *gate*: a few shared words, in which the writer makes a claim before
//! each write, and the owner counts its releases. Each side stores, fences and then loads. So the
//! owner sees the claim and waits, or the writer sees the count and checks its key again.
//!
//! A writer that is stopped would keep its claim for good. So the kernel takes the remote ranges
//! of the write from the gate itself, where the owner can empty them. The first range is a byte of
//! the owner's *guard*, a page at a random address. The kernel stops at the first range that is not
//! mapped, so a program that has taken over the owner's process id gets nothing.

use crate::direction::GateWords;
use crate::{peer, poller::Polled};
use polyrail_plugin_kit::Process;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::{param::page_size, process::Pid};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The owner's count of releases, which starts at 1. It is 0 while the gate is closed.
const EPOCH: usize = 0;
/// The number of the write above [`MARK`], or 0.
const CLAIM: usize = 1;
/// Two `iovec`s: the guard's byte, which the owner fills in, and the data.
const GUARD: usize = 2;
const DATA: usize = 4;
/// Tells a claim from garbage, for which nobody should wait.
const MARK: u32 = 0xc1a1_3ed5;
/// How often the owner looks at a claim that it waits for.
const NAP: Duration = Duration::from_micros(20);

const _: () = assert!(size_of::<libc::iovec>() == 16 && DATA + 2 <= GateWords::COUNT);

/// The owner's side: all the gates through which peers may write one context's memory.
pub struct Gates {
    open: Mutex<Vec<Arc<Gate>>>,
    guard: usize,
    process: Process,
}

struct Gate {
    words: GateWords,
    writer: Pid,
    socket: Arc<Polled>,
}

/// Closes its gate when it is dropped.
pub struct OpenGate(Arc<Gates>, Arc<Gate>);

impl Gates {
    pub fn new(random: usize) -> rustix::io::Result<Self> {
        // The stack is near the top of the address space, and little lies so far below it.
        let quarter = (&raw const random).addr() / 4;
        let hint = (quarter + random % quarter) / page_size() * page_size();
        // SAFETY: without `FIXED` the address is only a hint, so the page is a new one.
        let guard = unsafe {
            let (hint, access) = (hint as *mut _, ProtFlags::READ | ProtFlags::WRITE);
            let page = mm::mmap_anonymous(hint, page_size(), access, MapFlags::PRIVATE)?;
            let _ = mm::madvise(page, page_size(), Advice::LinuxDontFork);
            page.expose_provenance()
        };
        Ok(Self {
            open: Mutex::default(),
            guard,
            process: Process::current(),
        })
    }

    /// The guard's address, which no other context of this process has.
    pub fn guard(&self) -> u64 {
        self.guard as u64
    }

    /// `None` in a forked child, whose gates and lock are its parent's.
    fn lock(&self) -> Option<MutexGuard<'_, Vec<Arc<Gate>>>> {
        (!self.process.is_inherited())
            .then(|| self.open.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Lets the process at the other end of `socket` write.
    pub fn open(
        self: &Arc<Self>,
        words: GateWords,
        writer: Pid,
        socket: Arc<Polled>,
    ) -> Option<OpenGate> {
        let mut open = self.lock()?;
        words[GUARD].store(self.guard(), Relaxed);
        words[GUARD + 1].store(1, Relaxed);
        words[EPOCH].store(1, Release);
        let gate = Arc::new(Gate {
            words,
            writer,
            socket,
        });
        open.push(gate.clone());
        Some(OpenGate(self.clone(), gate))
    }

    /// Returns once no write can land under a key whose record was erased before this call.
    pub fn revoke(&self) {
        let Some(open) = self.lock() else {
            return;
        };
        for gate in open.iter() {
            gate.words[EPOCH].fetch_add(1, SeqCst);
        }
        open.iter().for_each(|gate| gate.outwait());
    }
}

impl Drop for Gates {
    fn drop(&mut self) {
        if !self.process.is_inherited() {
            // SAFETY: this is the page that `new` mapped, and nothing here points into it.
            let _ = unsafe { mm::munmap(self.guard as *mut _, page_size()) };
        }
    }
}

impl Gate {
    /// Calls off the write that has a claim, or waits for it if the kernel has begun it.
    fn outwait(&self) {
        fence(SeqCst);
        let claim = self.words[CLAIM].load(Acquire);
        if claim as u32 != MARK {
            return;
        }
        self.words[DATA + 1].store(0, SeqCst);
        while self.words[CLAIM].load(Acquire) == claim
            && !peer::has_hung_up(self.socket.as_fd())
            && !peer::is_stopped(self.writer)
        {
            std::thread::sleep(NAP);
        }
    }
}

impl Drop for OpenGate {
    fn drop(&mut self) {
        let Self(gates, gate) = self;
        if let Some(mut open) = gates.lock() {
            gate.words[EPOCH].store(0, SeqCst);
            gate.outwait();
            open.retain(|other| !Arc::ptr_eq(other, gate));
        }
    }
}

/// The writer's side of a gate.
pub struct Claims {
    words: GateWords,
    count: u32,
}

/// Keeps the owner from finishing a release.
pub struct Claim<'a>(&'a GateWords);

impl Claims {
    pub fn new(words: GateWords) -> Self {
        Self { words, count: 0 }
    }

    /// Announces a write, and gives the owner's count of releases. `None` if the gate is closed.
    pub fn make(&mut self, address: u64, length: usize) -> Option<(Claim<'_>, u64)> {
        let words = &self.words;
        self.count = self.count.wrapping_add(1);
        words[DATA].store(address, Relaxed);
        words[DATA + 1].store(length as u64, Relaxed);
        words[CLAIM].store(u64::from(self.count) << 32 | u64::from(MARK), Release);
        let claim = Claim(words);
        fence(SeqCst);
        let epoch = words[EPOCH].load(Acquire);
        (epoch != 0).then_some((claim, epoch))
    }
}

impl Claim<'_> {
    pub fn guard(&self) -> u64 {
        self.0[GUARD].load(Relaxed)
    }

    /// The two remote ranges, for the kernel to read when the write begins.
    pub fn ranges(&self) -> *const libc::iovec {
        self.0.pointer(GUARD).cast()
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.0[CLAIM].store(0, Release);
    }
}
