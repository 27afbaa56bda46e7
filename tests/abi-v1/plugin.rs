//! A plugin built from the frozen tables, which every host must load.
//!
//! It offers every table of version 1 with its layout, so the host compares each with its own. It
//! starts and describes a device, and declines all else. It also has a table from the future, and a
//! second transport whose layout is in a format that no host knows.

use polyrail_abi_v1::*;

const fn text(text: &'static str) -> Bytes {
    Bytes::of(text.as_bytes())
}

const MODULE: ModuleTable = ModuleTable {
    name: text("frozen"),
    version: text("1.0.0"),
    settings: &SettingInfo {
        name: text("max_payload"),
        kind: SettingKind::SIZE,
        default_value: text("4 KiB"),
        help: text("What the device claims."),
    },
    setting_count: 1,
    transports: (&[text("frozen"), text("future")] as &[Bytes]).as_ptr(),
    transport_count: 2,
};

/// The state is not a pointer, but the value of the setting.
unsafe extern "C" fn start<S>(
    startup: *const Startup,
    state: *mut *mut S,
    _: *mut ErrorText,
) -> Status {
    // SAFETY: the host's pointers are valid during the call, and it passes the one setting.
    unsafe {
        let value = (*(*startup).settings).value.to_text();
        *state = std::ptr::without_provenance_mut(value.parse().unwrap_or(0));
    }
    Status::OK
}

extern "C" fn count<S>(_: *mut S) -> u32 {
    1
}

unsafe extern "C" fn describe(
    state: *mut TransportState,
    _: u32,
    info: *mut DeviceInfo,
    _: *mut ErrorText,
) -> Status {
    let device = DeviceInfo {
        name: text("ice0"),
        pci_bus_id: text("0000:3b:00.0"),
        flags: DeviceFlags::INTRA_NODE,
        max_payload: state.addr(),
        costs: Costs::default(),
    };
    // SAFETY: the host's pointer is valid during the call.
    unsafe { *info = device };
    Status::OK
}

extern "C" fn accelerator(_: *mut AcceleratorState, _: u32) -> AcceleratorInfo {
    AcceleratorInfo {
        name: text("glacier"),
        pci_bus_id: text(""),
    }
}

/// Defines functions that give one answer, whatever their arguments' types.
macro_rules! answers {
    ($($name:ident($($argument:ident),*) -> $result:ty = $answer:expr;)*) => {$(
        extern "C" fn $name<$($argument),*>($(_: $argument),*) -> $result {
            $answer
        }
    )*};
}

answers! {
    no2(A, B) -> Status = Status::UNAVAILABLE;
    no3(A, B, C) -> Status = Status::UNAVAILABLE;
    no4(A, B, C, D) -> Status = Status::UNAVAILABLE;
    no5(A, B, C, D, E) -> Status = Status::UNAVAILABLE;
    no6(A, B, C, D, E, F) -> Status = Status::UNAVAILABLE;
    no7(A, B, C, D, E, F, G) -> Status = Status::UNAVAILABLE;
    end1(A) -> () = ();
    end2(A, B) -> () = ();
    end3(A, B, C) -> () = ();
    address(A) -> Bytes = text("");
    descriptor(A) -> i32 = -1;
    link(A, B, C) -> PeerLink = PeerLink::NONE;
    limits(A, B) -> OneSidedInfo = OneSidedInfo { max_put: 11, max_get: 12, ..Default::default() };
    atomics(A, B) -> AtomicInfo = AtomicInfo { ops64: AtomicOps::SWAP, ..Default::default() };
}

#[rustfmt::skip]
fn table(id: TableId) -> TableRef {
    match id {
        TableId::MODULE => TableRef::of(&MODULE),
        TableId::TRANSPORT => TableRef::of(&TransportTable {
            start, stop: end1, device_count: count, describe, open: no4, close: end2, address,
            reach: no4, connect: no4, disconnect: end3, send: no4, progress: no4,
        }),
        TableId::WAKEUP => TableRef::of(&WakeupTable { descriptor, arm: no2 }),
        TableId::SHORT => TableRef::of(&ShortTable { send: no4, take: no3 }),
        TableId::MANAGER => TableRef::of(&ManagerTable { listen: no4, stop_listening: end2, dial: no5, ends: no5 }),
        TableId::ONE_SIDED => TableRef::of(&OneSidedTable { describe: limits, put: no4, get: no4 }),
        TableId::ATOMIC => TableRef::of(&AtomicTable { describe: atomics, atomic: no4 }),
        TableId::REGISTRATION => TableRef::of(&RegistrationTable { register_memory: no5, deregister_memory: end2 }),
        TableId::SHARING => TableRef::of(&SharingTable { allocate: no5, release: end2, attach: no4, detach: end2 }),
        TableId::DEVICE_MEMORY => TableRef::of(&DeviceMemoryTable {
            start, stop: end1, device_count: count, describe: accelerator, link, classify: no5,
            allocate: no7, pin: no6, export_memory: no4, import_memory: no5, release: end2,
            open_dmabuf: no5, open_queue: no3, close_queue: end1, copy: no3, poll: no3,
        }),
        TableId(0x8000_0001) => TableRef::of(&[0_u64; 3]),
        _ => TableRef::ABSENT,
    }
}

/// The entry function.
#[unsafe(no_mangle)]
pub extern "C" fn polyrail_plugin_frozen_v1(id: TableId, transport: u32) -> TableRef {
    let mut found = table(id);
    if transport == 1 {
        found.layout_format = LayoutFormat(0x8000_0001);
        found.layout = std::ptr::dangling();
    }
    found
}
