//! What a device says of how it works.

use crate::case::{Case, Must, Step, ensure, needs};
use crate::rig::{LONGEST, NEAR, Rig};
use polyrail_loader::abi::{Access, Capabilities, DeviceFlags, OneSidedFlags};

pub(super) const CASES: &[Case] = &[
    Case {
        name: "capabilities.agree",
        rule: "A device's capabilities agree with the rest of its description.",
        run: agree,
    },
    Case {
        name: "capabilities.free_registration",
        rule: "With `FREE_REGISTRATION`, registering pins no memory.",
        run: free_registration,
    },
];

fn agree(rig: &mut Rig) -> Step {
    needs(rig.transport().has_capabilities(), "capabilities table")?;
    let device = &rig.ends[NEAR].device;
    let has = |capability| device.capabilities.contains(capability);
    ensure!(
        !has(Capabilities::NEVER_CUT) || device.flags.contains(DeviceFlags::INTRA_NODE),
        "it says NEVER_CUT but reaches other machines, so a cut link would lose messages"
    );
    ensure!(
        !has(Capabilities::NO_BUS) || device.pci_bus_id.is_none(),
        "it says NO_BUS but has a PCI bus id"
    );
    let kinds = [OneSidedFlags::DEVICE_MEMORY, OneSidedFlags::DMABUF];
    let takes_more = kinds.iter().any(|&it| device.one_sided.flags.contains(it));
    ensure!(
        !has(Capabilities::HOST_MEMORY_ONLY) || !takes_more,
        "it says HOST_MEMORY_ONLY but offers to move an accelerator's memory"
    );
    ensure!(
        !has(Capabilities::CPU_PUT) || has(Capabilities::CPU_GET | Capabilities::FREE_REGISTRATION),
        "it says CPU_PUT, but not both CPU_GET and FREE_REGISTRATION"
    );
    Ok(())
}

/// The bytes of this process that the kernel counts as locked or pinned.
fn pinned() -> Step<usize> {
    let status = std::fs::read_to_string("/proc/self/status").must("reading /proc/self/status")?;
    let kibibytes = status.lines().filter_map(|line| {
        let rest = line
            .strip_prefix("VmPin:")
            .or(line.strip_prefix("VmLck:"))?;
        rest.split_whitespace().next()?.parse::<usize>().ok()
    });
    Ok(kibibytes.sum::<usize>() << 10)
}

fn free_registration(rig: &mut Rig) -> Step {
    let capabilities = rig.ends[NEAR].device.capabilities;
    let is_free = capabilities.contains(Capabilities::FREE_REGISTRATION);
    let (stated, registers) = (
        rig.transport().has_capabilities(),
        rig.transport().has_registration(),
    );
    needs(stated && registers && is_free, "claim to free registration")?;
    let before = pinned()?;
    rig.area(NEAR, LONGEST, Access::LOCAL_WRITE | Access::REMOTE_READ)?;
    let gained = pinned()?.saturating_sub(before);
    ensure!(gained < LONGEST / 2, "registering pinned {gained} bytes");
    Ok(())
}
