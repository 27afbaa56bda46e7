//! What an actor does to its own process.

use anyhow::{Result, ensure};
use polyrail::Worker;
use rustix::process::{DumpableBehavior, Resource, Rlimit, getrlimit, setrlimit};
use std::io::{Read, Write};
use std::{fs::File, time::Duration};

fn limit(resource: Resource, most: u64) -> Result<()> {
    let limit = Rlimit {
        current: Some(most),
        ..getrlimit(resource)
    };
    Ok(setrlimit(resource, limit)?)
}

pub fn use_up_descriptors() -> Result<Vec<File>> {
    limit(Resource::Nofile, 256)?;
    Ok(std::iter::from_fn(|| File::open("/dev/null").ok()).collect())
}

/// Leaves `spare` bytes of address space.
pub fn limit_memory(spare: u64) -> Result<()> {
    let sizes = std::fs::read_to_string("/proc/self/statm")?;
    let pages: u64 = sizes.split(' ').next().unwrap_or_default().parse()?;
    limit(
        Resource::As,
        pages * rustix::param::page_size() as u64 + spare,
    )
}

/// Has the kernel refuse `process_vm_readv` and `/proc/PID/fd` to every ordinary process.
pub fn forbid_cma() -> Result<()> {
    Ok(rustix::process::set_dumpable_behavior(
        DumpableBehavior::NotDumpable,
    )?)
}

/// Gives the id of a child that has sent a message in a context of its own, and lives on.
pub fn fork_a_lingering_child() -> Result<i32> {
    let (mut report, mut reporter) = std::io::pipe()?;
    // SAFETY: the actor has one thread.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let context = crate::context()?;
        let (near, far) = (Worker::new(&context)?, Worker::new(&context)?);
        let endpoint = near.connect(far.address())?;
        let mut send = endpoint.send(0, vec![1]);
        while !send.is_done() || far.probe(0, 0).is_none() {
            near.progress();
            far.progress();
        }
        reporter.write_all(b"!")?;
        std::thread::sleep(Duration::from_secs(300));
        std::process::exit(0);
    }
    drop(reporter);
    ensure!(report.read(&mut [0])? == 1, "the child failed");
    Ok(child)
}

/// Runs the address and key fuzzers on seeded bytes. Gives how many forgeries of each were usable.
pub fn forge(count: u64) -> String {
    let usable = |body: fn(&[u8]) -> bool| {
        let seeds = (0..count).map(fastrand::Rng::with_seed);
        let inputs = seeds.map(|mut rng| Vec::from_iter((0..rng.usize(..24)).map(|_| rng.u8(..))));
        inputs.filter(|input| body(input)).count()
    };
    let [addresses, keys] = [polyrail_survival::address, polyrail_survival::key].map(usable);
    format!("{addresses} {keys}")
}
