//! The system calls that rustix does not wrap.

use linux_raw_sys::net;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{ffi::c_int, io};

/// Caps the wait between retransmissions and window probes. Linux has it since 6.15.
pub const TCP_RTO_MAX_MS: c_int = net::TCP_RTO_MAX_MS as c_int;

pub fn set_option(socket: BorrowedFd, level: c_int, name: c_int, value: &[u8]) -> io::Result<()> {
    let (data, length) = (value.as_ptr().cast(), value.len() as libc::socklen_t);
    // SAFETY: the kernel reads `length` bytes at `data`.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, data, length) })
}

/// The bytes that the peer's machine has not acknowledged. The end of the stream counts as one.
///
/// This is a difference of sequence numbers, so it stays true when a reset empties the send queue.
pub fn unacknowledged(socket: BorrowedFd) -> io::Result<usize> {
    let mut bytes: c_int = 0;
    // SAFETY: the request writes one integer.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) })?;
    Ok(bytes as usize)
}

/// A part of the kernel's `tcp_info`.
#[derive(Clone, Copy, Default)]
pub struct TcpInfo {
    /// Retransmissions or probes sent in a row without an answer.
    pub unanswered: u8,
    pub segments_received: u32,
    pub unsent_bytes: u32,
    pub bytes_acknowledged: u64,
    /// Counted in whole segments.
    pub bytes_in_flight: u64,
    pub segment_bytes: u64,
    /// The room that the peer has offered, which Linux tells since 5.4.
    pub window: Option<u64>,
    pub least_round_trip_us: Option<u64>,
}

pub fn tcp_info(socket: BorrowedFd) -> io::Result<TcpInfo> {
    // SAFETY: it holds only integers. An older kernel leaves the later ones at zero.
    let mut info: net::tcp_info = unsafe { std::mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    let (socket, data) = (socket.as_raw_fd(), (&raw mut info).cast());
    // SAFETY: the kernel writes at most `length` bytes at `data`.
    check(unsafe { libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, data, &mut length) })?;
    // qemu-user gives only the first word, and the zeros after it would read as a silent peer.
    if length as usize <= size_of::<c_int>() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    Ok(TcpInfo {
        unanswered: info.tcpi_retransmits.max(info.tcpi_probes),
        segments_received: info.tcpi_segs_in,
        unsent_bytes: info.tcpi_notsent_bytes,
        bytes_acknowledged: info.tcpi_bytes_acked,
        bytes_in_flight: u64::from(info.tcpi_unacked) * u64::from(info.tcpi_snd_mss),
        segment_bytes: info.tcpi_snd_mss.into(),
        window: (length as usize > std::mem::offset_of!(net::tcp_info, tcpi_snd_wnd))
            .then_some(info.tcpi_snd_wnd.into()),
        least_round_trip_us: (info.tcpi_min_rtt != u32::MAX).then_some(info.tcpi_min_rtt.into()),
    })
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
