//! The process at the other end of a socket, as the kernel vouches for it.

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The peer's process and user ids, unless it is outside this PID namespace.
///
/// The kernel then gives 0, which the credentials of `rustix` cannot hold.
pub fn identity(socket: BorrowedFd<'_>) -> Option<(Pid, u32)> {
    let mut peer = libc::ucred {
        pid: 0,
        uid: 0,
        gid: 0,
    };
    let mut length = size_of_val(&peer) as libc::socklen_t;
    let (socket, buffer) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the buffer is writable for `length` bytes. A failure leaves it as it is.
    unsafe {
        libc::getsockopt(
            socket,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            buffer,
            &raw mut length,
        )
    };
    Some((Pid::from_raw(peer.pid)?, peer.uid))
}

/// Whether it has closed its end, as it does when it ends.
pub fn has_hung_up(socket: BorrowedFd<'_>) -> bool {
    let mut entry = [PollFd::new(&socket, PollFlags::RDHUP)];
    poll(&mut entry, Some(&Timespec::default())) == Ok(1)
}

/// Whether a signal or a debugger has stopped all its threads. None is then copying, since the
/// kernel stops a thread only at the edges of such a call.
pub fn is_stopped(pid: Pid) -> bool {
    let is_still = |thread: std::io::Result<std::fs::DirEntry>| {
        let status = std::fs::read(thread.ok()?.path().join("stat")).ok()?;
        // The state follows the program's name, which is in brackets and may hold anything.
        let after_name = status.rsplit(|&byte| byte == b')').next()?;
        Some(matches!(after_name, [b' ', b'T' | b't' | b'Z', ..]))
    };
    std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero()))
        .is_ok_and(|mut threads| threads.all(|it| is_still(it) == Some(true)))
}
