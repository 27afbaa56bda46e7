//! The system calls that rustix does not wrap.

use std::ffi::{CStr, c_int};
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr};

/// Caps the wait between retransmissions and window probes. Linux has it since 6.15.
pub const TCP_RTO_MAX_MS: c_int = 44;

/// One record of `getifaddrs`. An interface has one for itself and one for each address.
pub struct Record {
    pub name: String,
    pub flags: c_int,
    pub detail: Detail,
}

pub enum Detail {
    Hardware(Vec<u8>),
    Ip { ip: IpAddr, mask: IpAddr },
    Other,
}

pub fn interface_records() -> io::Result<Vec<Record>> {
    let mut first = ptr::null_mut();
    // SAFETY: the call writes one pointer.
    check(unsafe { libc::getifaddrs(&raw mut first) })?;
    let (mut records, mut next) = (Vec::new(), first);
    // SAFETY: the list, and all it points at, is valid until it is freed here.
    unsafe {
        while let Some(entry) = next.as_ref() {
            let detail = match (ip_of(entry.ifa_addr), ip_of(entry.ifa_netmask)) {
                (Some(ip), Some(mask)) => Detail::Ip { ip, mask },
                _ => hardware_of(entry.ifa_addr).map_or(Detail::Other, Detail::Hardware),
            };
            let name = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            records.push(Record {
                name: name.into_owned(),
                flags: entry.ifa_flags as c_int,
                detail,
            });
            next = entry.ifa_next;
        }
        libc::freeifaddrs(first);
    }
    Ok(records)
}

/// # Safety
/// `address` must be null or a whole socket address.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise; the family says which structure it is.
    unsafe {
        match c_int::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(v4.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(v6.sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}

/// At most the first 8 bytes of a hardware address.
///
/// # Safety
/// As for [`ip_of`].
unsafe fn hardware_of(address: *const libc::sockaddr) -> Option<Vec<u8>> {
    // SAFETY: the caller's promise; the family says which structure it is.
    unsafe {
        (c_int::from(address.as_ref()?.sa_family) == libc::AF_PACKET).then(|| {
            let link = address.cast::<libc::sockaddr_ll>().read_unaligned();
            let bytes = link.sll_addr.into_iter();
            bytes.take(link.sll_halen.into()).collect()
        })
    }
}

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
}

pub fn tcp_info(socket: BorrowedFd) -> io::Result<TcpInfo> {
    // The C libraries' copies of the structure stop short of the last two fields.
    const RETRANSMITS: usize = 2;
    const PROBES: usize = 3;
    const SEGS_IN: usize = 140;
    const NOTSENT_BYTES: usize = 144;
    let mut raw = [0u8; NOTSENT_BYTES + 4];
    let mut length = raw.len() as libc::socklen_t;
    let (socket, data) = (socket.as_raw_fd(), raw.as_mut_ptr().cast());
    // SAFETY: the kernel writes at most `length` bytes at `data`.
    check(unsafe { libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, data, &mut length) })?;
    let word = |at: usize| u32::from_ne_bytes([raw[at], raw[at + 1], raw[at + 2], raw[at + 3]]);
    Ok(TcpInfo {
        unanswered: raw[RETRANSMITS].max(raw[PROBES]),
        segments_received: word(SEGS_IN),
        unsent_bytes: word(NOTSENT_BYTES),
    })
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
