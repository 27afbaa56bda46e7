//! An accelerator's memory.

use crate::case::{Case, Must, Step, Stop, ensure, explained};
use crate::rig::{Gpu, Rig, pattern};
use polyrail_loader::abi::{Direction, MAX_HANDLE, MemoryKind, PeerLink, Status};
use std::{collections::HashSet, os::fd::OwnedFd, thread};

const KINDS: [MemoryKind; 2] = [MemoryKind::DEVICE, MemoryKind::MANAGED];

pub(super) const CASES: &[Case] = &[
    Case {
        name: "memory.describe",
        rule: "Each accelerator has a name, a PCI bus id in sysfs's form or none, and known links.",
        run: describing,
    },
    Case {
        name: "memory.classify",
        rule: "Every byte of an allocation gives its kind, device and whole extent.",
        run: classifying,
    },
    Case {
        name: "memory.host",
        rule: "Host memory, pinned or not, is no accelerator's, and fails if it was expected to be.",
        run: host_memory,
    },
    Case {
        name: "memory.freed",
        rule: "Freed memory is refused, and a later allocation has another identity.",
        run: freed,
    },
    Case {
        name: "memory.exhausted",
        rule: "An allocation that cannot be met fails as EXHAUSTED, and later ones still work.",
        run: exhausted,
    },
    Case {
        name: "memory.copy",
        rule: "A copy in any direction moves exactly its bytes, at any alignment.",
        run: copying,
    },
    Case {
        name: "memory.queue",
        rule: "Each of many copies in flight hands its token back once, after its bytes arrived.",
        run: |rig| in_pieces(rig, false),
    },
    Case {
        name: "memory.close",
        rule: "Closing a queue waits for its copies.",
        run: |rig| in_pieces(rig, true),
    },
    Case {
        name: "memory.threads",
        rule: "Any thread may use the memory, with no driver context of its own.",
        run: threads,
    },
    Case {
        name: "memory.import",
        rule: "A handle leads to the whole allocation, even in the process that exported it.",
        run: importing,
    },
    Case {
        name: "memory.bad_handle",
        rule: "A damaged handle is refused with a reason, or reaches no more than was exported.",
        run: bad_handles,
    },
    Case {
        name: "memory.dmabuf",
        rule: "A dma-buf is closed on exec and covers its allocation.",
        run: dmabuf,
    },
    Case {
        name: "memory.live",
        rule: "An allocation is live, on any thread, until it is freed, whatever takes its place.",
        run: live,
    },
    Case {
        name: "memory.dmabuf_range",
        rule: "A dma-buf of part of an allocation is closed on exec and covers that part.",
        run: dmabuf_range,
    },
];

fn describing(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    let devices = gpu.memory.devices();
    for (peer, device) in (0..).zip(&devices) {
        ensure!(!device.name.is_empty(), "accelerator {peer} has no name");
        let bus = &device.pci_bus_id;
        let shape = bus.replace(|digit| matches!(digit, '0'..='9' | 'a'..='f'), "x");
        ensure!(
            bus.is_empty() || shape.ends_with("xxxx:xx:xx.x"),
            "{bus:?} is no PCI bus id"
        );
        if peer != gpu.device {
            let link = gpu.memory.link(gpu.device, peer);
            ensure!(
                link.0 <= PeerLink::DEDICATED.0,
                "the link to {peer} is {link:?}"
            );
        }
    }
    Ok(())
}

fn classifying(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    for (kind, length) in KINDS
        .into_iter()
        .flat_map(|kind| [(kind, 1), (kind, 3_000_001)])
    {
        let (block, extent) = gpu.allocate(kind, length)?;
        let covers =
            extent.base <= block.address && block.address + length <= extent.base + extent.length;
        ensure!(
            covers && (extent.kind, extent.device) == (kind, gpu.device),
            "{length} bytes of {kind:?} at {:#x} gave {extent:x?}",
            block.address
        );
        for offset in [length / 2, length - 1] {
            let again = gpu
                .memory
                .classify(block.address + offset, kind)
                .must("classify")?;
            ensure!(
                again == extent,
                "byte {offset} gave {again:x?}, not {extent:x?}"
            );
        }
    }
    Ok(())
}

fn host_memory(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    let (heap, stack) = (Box::new(0u8), 0u8);
    let check = |address: usize| {
        let extent = gpu
            .memory
            .classify(address, MemoryKind::HOST)
            .must("classify")?;
        ensure!(
            extent.kind == MemoryKind::HOST,
            "host memory gave {extent:x?}"
        );
        gpu.refuses(address)
    };
    // The first comes before anything could have made a context.
    check((&raw const *heap).addr())?;
    let (_block, extent) = gpu.allocate(MemoryKind::DEVICE, 1)?;
    check((&raw const stack).addr())?;
    check(gpu.pinned(&extent, &[0])?.address())
}

fn freed(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    let mut seen = HashSet::new();
    for _ in 0..8 {
        let (block, extent) = gpu.allocate(MemoryKind::DEVICE, 4 << 20)?;
        ensure!(
            seen.insert((extent.base, extent.identity)),
            "{extent:x?} came twice"
        );
        drop(block);
        gpu.refuses(extent.base)?;
    }
    Ok(())
}

fn exhausted(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    let length = (1u64 << 44).try_into().unwrap_or(usize::MAX);
    let Err(error) = gpu.memory.allocate(MemoryKind::DEVICE, gpu.device, length) else {
        return Err(Stop::Failed(format!("it allocated {length} bytes")));
    };
    explained("allocate", &error)?;
    ensure!(
        error.status() == Status::EXHAUSTED,
        "it gave {:?}: {error}",
        error.status()
    );
    gpu.round_trip(MemoryKind::DEVICE, 100)
}

fn copying(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    for kind in KINDS {
        for length in [1, 7, 4097, (2 << 20) + 3] {
            gpu.round_trip(kind, length)?;
        }
    }
    Ok(())
}

const PIECES: usize = 200;
const PIECE: usize = 4099;

/// Starts copying a block to pinned memory in many pieces, and either closes the queue or polls it.
fn in_pieces(rig: &mut Rig, close: bool) -> Step {
    let gpu = Gpu::start(rig)?;
    let expected = pattern::bytes(1, PIECES * PIECE);
    let (block, extent) = gpu.allocate(MemoryKind::DEVICE, expected.len())?;
    gpu.write(&extent, block.address, &expected)?;
    let pinned = gpu.pinned(&extent, &vec![0; expected.len()])?;
    let mut copies = gpu.copies()?;
    for offset in (0..PIECES).map(|piece| piece * PIECE) {
        let (to, from) = (pinned.address() + offset, block.address + offset);
        // SAFETY: both ranges are in blocks that outlive the queue.
        unsafe { copies.start(&extent, Direction::TO_HOST, to, from, PIECE) }?;
    }
    match close {
        true => drop(copies),
        false => copies.wait(&gpu)?,
    }
    let wrong = pattern::first_difference(pinned.bytes(), &expected);
    ensure!(wrong.is_none(), "byte {wrong:?} had not arrived");
    Ok(())
}

fn threads(rig: &mut Rig) -> Step {
    let gpu = &Gpu::start(rig)?;
    let (block, extent) = gpu.allocate(MemoryKind::DEVICE, 4 * PIECE)?;
    let work = |index: usize| {
        let (address, bytes) = (block.address + index * PIECE, pattern::bytes(index, PIECE));
        let found = gpu
            .memory
            .classify(address, MemoryKind::HOST)
            .must("classify")?;
        ensure!(
            found == extent,
            "another thread got {found:x?}, not {extent:x?}"
        );
        gpu.write(&extent, address, &bytes)?;
        gpu.holds(&extent, address, &bytes)?;
        gpu.round_trip(MemoryKind::DEVICE, PIECE)
    };
    thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|index| scope.spawn(move || work(index)));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| "it panicked").must("a thread")?)
    })
}

fn optional<T>(result: polyrail_loader::driver::Result<T>, call: &str) -> Step<T> {
    result.or_else(|error| {
        explained(call, &error)?;
        Err(Stop::NotApplicable(error.to_string()))
    })
}

fn importing(rig: &mut Rig) -> Step {
    let (gpu, importer) = (Gpu::start(rig)?, Gpu::start(rig)?);
    let bytes = pattern::bytes(2, 100_000);
    let (block, extent) = gpu.allocate(MemoryKind::DEVICE, bytes.len())?;
    gpu.write(&extent, block.address, &bytes)?;
    let handle = optional(gpu.memory.export(&extent), "export")?;
    let (target, beside) = importer.allocate(MemoryKind::DEVICE, bytes.len())?;
    let mapping = importer.memory.import(&beside, &handle).must("import")?;
    ensure!(
        mapping.length == extent.length,
        "it mapped {} bytes of {}",
        mapping.length,
        extent.length
    );
    let from = mapping.address + (block.address - extent.base);
    // SAFETY: both ranges are in blocks that outlive the call.
    unsafe {
        importer.copy(
            &beside,
            Direction::ON_DEVICE,
            target.address,
            from,
            bytes.len(),
        )
    }?;
    importer.holds(&beside, target.address, &bytes)
}

fn bad_handles(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    let (_block, extent) = gpu.allocate(MemoryKind::DEVICE, 4096)?;
    let good = optional(gpu.memory.export(&extent), "export")?;
    let flipped = (0..good.len()).map(|index| {
        let mut handle = good.clone();
        handle[index] ^= 0x40;
        handle
    });
    let cut = (0..good.len()).map(|length| good[..length].to_vec());
    let noise = [good.len(), MAX_HANDLE].map(|length| pattern::bytes(3, length));
    for handle in flipped.chain(cut).chain(noise) {
        match gpu.memory.import(&extent, &handle) {
            Ok(mapping) => ensure!(
                mapping.length <= extent.length,
                "{handle:x?} mapped {} bytes",
                mapping.length
            ),
            Err(error) => explained("import", &error)?,
        }
    }
    Ok(())
}

fn dmabuf(rig: &mut Rig) -> Step {
    let gpu = Gpu::start(rig)?;
    let (_block, extent) = gpu.allocate(MemoryKind::DEVICE, (2 << 20) + 1)?;
    let (file, offset) = optional(gpu.memory.open_dmabuf(&extent), "open_dmabuf")?;
    covers(file, offset, extent.length)
}

fn with_pools(rig: &Rig) -> Step<Gpu> {
    let gpu = Gpu::start(rig)?;
    match gpu.memory.has_pools() {
        true => Ok(gpu),
        false => Err(Stop::NotApplicable(
            "it has no device-pools table".to_owned(),
        )),
    }
}

fn live(rig: &mut Rig) -> Step {
    let gpu = with_pools(rig)?;
    let (block, extent) = gpu.allocate(MemoryKind::DEVICE, 4 << 20)?;
    let asked = thread::scope(|scope| scope.spawn(|| gpu.memory.is_live(&extent)).join());
    ensure!(asked.is_ok_and(|live| live), "{extent:x?} is not live");
    drop(block);
    ensure!(!gpu.memory.is_live(&extent), "freed memory is live");
    let (_block, later) = gpu.allocate(MemoryKind::DEVICE, 4 << 20)?;
    ensure!(
        !gpu.memory.is_live(&extent) && gpu.memory.is_live(&later),
        "it takes {later:x?} for {extent:x?}"
    );
    Ok(())
}

fn dmabuf_range(rig: &mut Rig) -> Step {
    let gpu = with_pools(rig)?;
    let (block, extent) = gpu.allocate(MemoryKind::DEVICE, 6 << 20)?;
    let part = block.address + (2 << 20) + 5..block.address + (4 << 20) + 9;
    let opened = gpu.memory.open_dmabuf_range(&extent, part.clone());
    let (file, offset) = optional(opened, "open_dmabuf_range")?;
    covers(file, offset, part.len())
}

fn covers(file: OwnedFd, offset: u64, length: usize) -> Step {
    let flags = rustix::io::fcntl_getfd(&file).must("fcntl")?;
    ensure!(
        flags.contains(rustix::io::FdFlags::CLOEXEC),
        "the descriptor stays open on exec"
    );
    let size = rustix::fs::seek(&file, rustix::fs::SeekFrom::End(0)).must("lseek")?;
    ensure!(
        offset + length as u64 <= size,
        "it has {size} bytes, from {offset}, for {length}"
    );
    Ok(())
}
