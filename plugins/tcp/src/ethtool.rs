//! What a network interface's driver says of it.
//!
//! The link speed is the one that sysfs shows, but this costs far less and is always about
//! the caller's network namespace.

use std::os::fd::{AsRawFd, BorrowedFd};

const ETHTOOL_GSET: u32 = 1;
const ETHTOOL_GDRVINFO: u32 = 3;

/// `struct ethtool_cmd` of `<linux/ethtool.h>`, which neither libc nor linux-raw-sys has.
#[repr(C)]
#[derive(Default)]
struct Settings {
    command: u32,
    _modes: [u32; 2],
    speed: u16,
    _port: [u8; 6],
    _coalescing: [u32; 2],
    speed_high: u16,
    _crossover: [u8; 2],
    _rest: [u32; 3],
}

/// `struct ethtool_drvinfo`.
#[repr(C)]
#[derive(Default)]
struct Driver {
    command: u32,
    name: [u8; 32],
    _versions: [[u8; 32]; 2],
    bus: [u8; 32],
    _rom_version: [u8; 32],
    _rest: [u32; 8],
}

const _: () = assert!(size_of::<Settings>() == 44 && size_of::<Driver>() == 196);

/// # Safety
/// `question` must start with its command, and be the structure that the kernel writes for it.
unsafe fn ask<T>(socket: BorrowedFd, name: &str, mut question: T) -> Option<T> {
    // SAFETY: zeros are a valid `ifreq`. The kernel reads the whole union, not only the pointer.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_data = (&raw mut question).cast();
    for (target, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *target = byte as libc::c_char;
    }
    // SAFETY: the caller's promise.
    let result =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    (result == 0).then_some(question)
}

pub fn megabits(socket: BorrowedFd, name: &str) -> Option<u64> {
    let question = Settings {
        command: ETHTOOL_GSET,
        ..Settings::default()
    };
    // SAFETY: it is that command's structure.
    let answer = unsafe { ask(socket, name, question) }?;
    // An unknown speed is 0 or -1.
    let speed = i32::from(answer.speed_high) << 16 | i32::from(answer.speed);
    (speed > 0).then_some(speed as u64)
}

/// Whether it is known to be neither a bridge nor on a PCI bus, so that sysfs has nothing to add.
pub fn is_plain_software(socket: BorrowedFd, name: &str) -> bool {
    let question = Driver {
        command: ETHTOOL_GDRVINFO,
        ..Driver::default()
    };
    // SAFETY: it is that command's structure.
    unsafe { ask(socket, name, question) }
        .is_some_and(|driver| !driver.name.starts_with(b"bridge\0") && !driver.bus.contains(&b':'))
}
