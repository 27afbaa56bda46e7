//! The process at the other end of a socket, as the kernel vouches for it.

use rustix::process::Pid;
use std::os::fd::{AsRawFd, BorrowedFd};

/// The peer's process id, unless it is outside this PID namespace.
///
/// The kernel then gives 0, which the credentials of `rustix` cannot hold.
pub fn pid(socket: BorrowedFd<'_>) -> Option<Pid> {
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
    Pid::from_raw(peer.pid)
}
