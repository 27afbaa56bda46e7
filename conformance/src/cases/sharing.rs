//! Memory that local peers map.

use crate::case::{Case, Must, Step, Stop, ensure, explained, needs};
use crate::rig::{FAR, NEAR, Rig, UNTOUCHED, pattern};
use polyrail_loader::abi::{MAX_KEY, Status};
use polyrail_loader::driver::{Allocation, Attachment};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use rustix::param::page_size;
use std::ptr::NonNull;

pub(super) const CASES: &[Case] = &[
    Case {
        name: "sharing.allocate",
        rule: "An allocation is zeroed, page-aligned and writable, even after another was released.",
        run: allocations,
    },
    Case {
        name: "sharing.attach",
        rule: "An attachment maps the same memory as its allocation, for at least its length.",
        run: attachments,
    },
    Case {
        name: "sharing.fixed_address",
        rule: "An allocation at a given address replaces what was mapped there.",
        run: fixed_address,
    },
    Case {
        name: "sharing.release",
        rule: "Release clears an attachment's `alive` word for good; its pointers stay valid, but reach no later allocation.",
        run: release,
    },
    Case {
        name: "sharing.malformed_key",
        rule: "A key is untrusted: attaching a malformed one fails with a reason.",
        run: malformed_key,
    },
];

fn read(address: usize, length: usize) -> Vec<u8> {
    // SAFETY: each caller holds an allocation or attachment of that range.
    unsafe { std::slice::from_raw_parts(address as *const u8, length) }.to_vec()
}

fn write(address: usize, bytes: &[u8]) {
    // SAFETY: each caller holds an allocation or attachment of that range.
    unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) }
}

fn applies(rig: &Rig) -> Step {
    needs(rig.transport().has_sharing(), "sharing table")
}

fn allocate(rig: &Rig, length: usize) -> Step<Allocation> {
    applies(rig)?;
    // SAFETY: with no address given, nothing is replaced.
    let allocation = unsafe { Allocation::new(&rig.ends[FAR].transport, None, length) };
    fresh(allocation.must("allocate")?, length)
}

fn fresh(allocation: Allocation, length: usize) -> Step<Allocation> {
    let address = allocation.address;
    let aligned = address != 0 && address.is_multiple_of(page_size());
    ensure!(aligned, "an allocation starts at {address:#x}");
    let zeroed = read(address, length) == vec![0; length];
    ensure!(zeroed, "an allocation of {length} bytes is not zeroed");
    Ok(allocation)
}

/// Attaches an allocation, and checks that each side sees what the other writes.
fn attach(rig: &Rig, allocation: &Allocation, length: usize) -> Step<Attachment> {
    let attachment = match Attachment::new(&rig.ends[NEAR].transport, allocation.key.as_bytes()) {
        Err(error) if error.status() == Status::DENIED => {
            return Err(Stop::NotApplicable(format!("attach is denied: {error}")));
        }
        attached => attached.must("attach")?,
    };
    let mapped = attachment.data().len();
    ensure!(mapped >= length, "it mapped {mapped} bytes of {length}");
    ensure!(attachment.is_alive(), "`alive` is 0 before the release");
    let sides = [allocation.address, attachment.data().addr()];
    for writer in [0, 1] {
        let bytes = pattern::bytes(writer, length);
        write(sides[writer], &bytes);
        let seen = read(sides[1 - writer], length) == bytes;
        ensure!(seen, "one side does not see what the other wrote");
    }
    Ok(attachment)
}

fn lengths() -> [usize; 4] {
    [1, page_size(), page_size() + 1, 300_000]
}

fn allocations(rig: &mut Rig) -> Step {
    for length in lengths().repeat(2) {
        let allocation = allocate(rig, length)?;
        write(allocation.address, &vec![UNTOUCHED; length]);
    }
    Ok(())
}

fn attachments(rig: &mut Rig) -> Step {
    for length in lengths() {
        let allocation = allocate(rig, length)?;
        let _first = attach(rig, &allocation, length)?;
        attach(rig, &allocation, length)?;
    }
    Ok(())
}

fn fixed_address(rig: &mut Rig) -> Step {
    applies(rig)?;
    let (length, access) = (2 * page_size(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping, at an address that the kernel picks.
    let place = unsafe { mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE) };
    let place = place.must("mmap")?.cast::<u8>();
    write(place.addr(), &vec![UNTOUCHED; length]);
    // SAFETY: nothing else uses the mapping, which the allocation takes over.
    let allocation =
        unsafe { Allocation::new(&rig.ends[FAR].transport, NonNull::new(place), length) };
    let allocation = fresh(allocation.must("allocate")?, length)?;
    ensure!(
        allocation.address == place.addr(),
        "it chose another address"
    );
    attach(rig, &allocation, length).map(drop)
}

fn release(rig: &mut Rig) -> Step {
    let length = page_size();
    let allocation = allocate(rig, length)?;
    let (attachment, key) = (attach(rig, &allocation, length)?, allocation.key);
    drop(allocation);
    ensure!(!attachment.is_alive(), "`alive` is not 0 after the release");
    let later = allocate(rig, length)?;
    write(attachment.data().addr(), &vec![UNTOUCHED; length]);
    let _later = fresh(later, length)?;
    ensure!(!attachment.is_alive(), "a later allocation revived `alive`");
    let stale = Attachment::new(&rig.ends[NEAR].transport, key.as_bytes());
    let revived = stale.is_ok_and(|stale| stale.is_alive());
    ensure!(!revived, "the key of released memory attached live memory");
    Ok(())
}

fn malformed_key(rig: &mut Rig) -> Step {
    let allocation = allocate(rig, 1)?;
    let key = allocation.key.as_bytes();
    for damaged in [&[], &key[..key.len() / 2], &[0xff; MAX_KEY + 1]] {
        let Err(error) = Attachment::new(&rig.ends[NEAR].transport, damaged) else {
            let length = damaged.len();
            return Err(Stop::Failed(format!("it attached a key of {length} bytes")));
        };
        explained("attach", &error)?;
    }
    Ok(())
}
