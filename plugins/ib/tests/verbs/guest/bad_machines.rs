//! Machines where RDMA cannot work. Each gives a reason with its fix, and the job goes on.

use super::faults::cut_the_wire;
use super::rig::*;
use super::spy::{self, Count};
use super::{Change, child, is_child, passes, shell};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

/// Moves data over TCP, and checks what is said of the module and its devices.
#[track_caller]
fn falls_back(settings: &[(&str, &str)], words: &[&str]) {
    // With the wire down, only the loopback device is left.
    let settings = [settings, &[("transports", "^shm")]].concat();
    let (near, far) = (Side::new(&settings), Side::new(&settings));
    let mut pair = Pair::by(&far.engine.address().clone(), near, far);
    pair.check(100_000);
    assert!(pair.lanes()[0].starts_with("tcp/"), "{:?}", pair.lanes());
    let modules = pair.near.engine.context().modules();
    let module = modules.reports().iter().find(|it| it.name == "ib");
    let mut reasons = module.unwrap().reason.clone();
    reasons.extend(modules.skipped().iter().map(|it| &*it.reason));
    assert!(words.iter().all(|word| reasons.contains(word)), "{reasons}");
}

/// Leaves this process as an ordinary user's would be, with this limit on locked memory.
fn limit_memlock(bytes: usize) {
    let mut own = capabilities(None).unwrap();
    own.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, own).unwrap();
    let (current, maximum) = (Some(bytes as u64), None);
    setrlimit(Resource::Memlock, Rlimit { current, maximum }).unwrap();
}

#[test]
#[ignore = "runs in the VM"]
fn no_libibverbs() {
    if is_child() {
        return falls_back(&[], &["libibverbs.so.1", "install"]);
    }
    let library = shell("realpath /usr/lib/*/libibverbs.so.1");
    let library = library.trim();
    let _gone = Change::new(
        &format!("mv {library} /hidden"),
        &format!("mv /hidden {library}"),
    );
    passes(&mut child());
}

#[test]
#[ignore = "runs in the VM"]
fn no_device() {
    let _gone = Change::new(
        "mount -t tmpfs none /dev/infiniband",
        "umount /dev/infiniband",
    );
    falls_back(&[], &["no RDMA device", "/dev/infiniband"]);
}

#[test]
#[ignore = "runs in the VM"]
fn ports_that_are_down() {
    let _cut = cut_the_wire();
    shell("while rdma link | grep -q ACTIVE; do sleep 0.1; done");
    falls_back(&[], &["the port is down", "ip link set"]);
}

#[test]
#[ignore = "runs in the VM"]
fn a_gid_or_partition_that_the_port_lacks() {
    falls_back(&[("ib.gid_index", "9")], &["no GID at index 9", "`auto`"]);
    falls_back(&[("ib.pkey", "0x8009")], &["0x8009", "ib.pkey"]);
}

#[test]
#[ignore = "runs in the VM"]
fn no_locked_memory_for_an_interface() {
    if !is_child() {
        return drop(passes(&mut child()));
    }
    limit_memlock(64 << 10);
    falls_back(&[], &["locked memory is 64 KiB", "ulimit -l"]);
}

#[test]
#[ignore = "runs in the VM"]
fn little_locked_memory_for_buffers() {
    if !is_child() {
        let log = passes(&mut child());
        return assert_eq!(log.matches("ulimit -l").count(), 1, "{log}");
    }
    limit_memlock(10 * MIB);
    let mut pair = Pair::across("rc", &[("ib.receive_buffers", "128")]);
    // Together these pass the limit, so the caches must make room.
    let mut buffers = [(); 6].map(|()| [Pages::holding(pattern(0, MIB)), Pages::zeroed(MIB)]);
    let [reads] = spy::during([Count::Reads], || {
        for [source, target] in &mut buffers {
            pair.deliver(source.lend(), target.lend());
            target.assert_holds(pattern(0, MIB));
        }
    });
    assert_eq!(reads, 6);
    // These never fit, and go in pieces.
    (0..2).for_each(|_| pair.check(10 * MIB));
}
