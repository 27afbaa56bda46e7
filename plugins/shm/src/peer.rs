//! The process at the other end of a socket, as the kernel vouches for it.

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// Reads a socket option that consists of `N` integers.
fn option<const N: usize>(socket: BorrowedFd<'_>, name: i32) -> Result<[i32; N], Errno> {
    let mut value = [0; N];
    let mut length = size_of_val(&value) as libc::socklen_t;
    let (socket, buffer) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: the buffer is writable for `length` bytes.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, name, buffer, &raw mut length) } {
        0 => Ok(value),
        _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
    }
}

/// The peer's process id, unless it is outside this PID namespace.
pub fn pid(socket: BorrowedFd<'_>) -> Option<Pid> {
    let [pid, _user, _group] = option(socket, libc::SO_PEERCRED).ok()?;
    Pid::from_raw(pid)
}

/// A descriptor that becomes readable when the peer ends, even if a child of it keeps the socket
/// open. `SRCH` means that it has ended already.
pub fn exit_notice(socket: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    match option(socket, libc::SO_PEERPIDFD) {
        // SAFETY: the kernel has just made this descriptor for us.
        Ok([descriptor]) => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
        // Before Linux 6.5.
        Err(Errno::NOPROTOOPT) => pidfd_open(pid(socket).ok_or(Errno::NOSYS)?, PidfdFlags::empty()),
        Err(Errno::INVAL) => Err(Errno::SRCH),
        Err(error) => Err(error),
    }
}
