//! What a network interface's driver says of it.
//!
//! The link speed is the one that sysfs shows, but this costs far less and is always about
//! the caller's network namespace.

use std::os::fd::{AsRawFd, BorrowedFd};

/// `struct ethtool_cmd`, the answer to `ETHTOOL_GSET`.
const SETTINGS: (u32, usize) = (1, 44);
/// `struct ethtool_drvinfo`, the answer to `ETHTOOL_GDRVINFO`.
const DRIVER: (u32, usize) = (3, 196);

fn ask(socket: BorrowedFd, name: &str, (command, length): (u32, usize)) -> Option<Vec<u8>> {
    let mut answer = vec![0; length];
    answer[..4].copy_from_slice(&command.to_ne_bytes());
    // SAFETY: zeros are a valid `ifreq`. The kernel reads the whole union, not only the pointer.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_data = answer.as_mut_ptr().cast();
    for (target, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *target = byte as libc::c_char;
    }
    // SAFETY: `answer` is as long as what the kernel writes for this command.
    let result =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    (result == 0).then_some(answer)
}

pub fn megabits(socket: BorrowedFd, name: &str) -> Option<u64> {
    let answer = ask(socket, name, SETTINGS)?;
    let half = |at: usize| i32::from(u16::from_ne_bytes([answer[at], answer[at + 1]]));
    // An unknown speed is 0 or -1.
    let speed = half(28) << 16 | half(12);
    (speed > 0).then_some(speed as u64)
}

/// Whether it is known to be neither a bridge nor on a PCI bus, so that sysfs has nothing to add.
pub fn is_plain_software(socket: BorrowedFd, name: &str) -> bool {
    ask(socket, name, DRIVER).is_some_and(|answer| {
        let (driver, bus) = (&answer[4..36], &answer[100..132]);
        !driver.starts_with(b"bridge\0") && !bus.contains(&b':')
    })
}
