//! Writing to the log's file or to standard error, whatever state the program has left it in.

use rustix::io::{Errno, FdFlags, fcntl_getfd, retry_on_intr};
use std::fmt::{self, Arguments, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;

/// Writes a line, or as much of it as can be written now. It takes no lock and allocates nothing,
/// so it works in a forked child and when memory has run out.
pub(crate) fn write(text: Arguments<'_>) {
    let stderr = std::io::stderr();
    // Once a program has closed its standard error, the next descriptor takes that number, and a
    // line would corrupt a connection. Ours are all close-on-exec, and a standard error is not.
    let is_open = || fcntl_getfd(&stderr).is_ok_and(|flags| !flags.contains(FdFlags::CLOEXEC));
    let file = crate::file::get().map(AsFd::as_fd);
    if let Some(file) = file.or_else(|| is_open().then(|| stderr.as_fd())) {
        let mut line = Line {
            file,
            bytes: [0; libc::PIPE_BUF],
            length: 0,
        };
        let _ = line.write_fmt(text).and_then(|()| line.flush());
    }
}

/// Gathers a line into one write, so that the ranks that share a pipe do not mix their words.
struct Line<'a> {
    file: BorrowedFd<'a>,
    bytes: [u8; libc::PIPE_BUF],
    length: usize,
}

impl Line<'_> {
    fn flush(&mut self) -> fmt::Result {
        let mut rest = &self.bytes[..std::mem::take(&mut self.length)];
        while !rest.is_empty() {
            match write_without_signal(self.file, rest) {
                Ok(written @ 1..) => rest = &rest[written..],
                _ => return Err(fmt::Error),
            }
        }
        Ok(())
    }
}

impl Write for Line<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for &byte in text.as_bytes() {
            if self.length == self.bytes.len() {
                self.flush()?;
            }
            self.bytes[self.length] = byte;
            self.length += 1;
        }
        Ok(())
    }
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

/// A broken pipe raises SIGPIPE and a file at `ulimit -f` SIGXFSZ, which by default end a C program.
/// Handlers are the program's, so both are blocked for the write, and the one it raised is taken.
fn write_without_signal(file: BorrowedFd<'_>, bytes: &[u8]) -> Result<usize, Errno> {
    let blocked = signal_set(&[libc::SIGPIPE, libc::SIGXFSZ]);
    let (mut mask, mut pending) = (signal_set(&[]), signal_set(&[]));
    // SAFETY: the sets outlive each call, and the thread's mask is put back.
    unsafe {
        libc::pthread_sigmask(libc::SIG_BLOCK, &blocked, &mut mask);
        libc::sigpending(&mut pending);
        let written = retry_on_intr(|| rustix::io::write(file, bytes));
        let raised = match written {
            Err(Errno::PIPE) => Some(libc::SIGPIPE),
            Err(Errno::FBIG) => Some(libc::SIGXFSZ),
            _ => None,
        };
        // One that was pending before is the program's, and ours has merged with it.
        if let Some(signal) = raised.filter(|&it| libc::sigismember(&pending, it) == 0) {
            let at_once: libc::timespec = std::mem::zeroed();
            libc::sigtimedwait(&signal_set(&[signal]), null_mut(), &at_once);
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, null_mut());
        written
    }
}
