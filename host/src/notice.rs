//! Warnings that every rank of a job would repeat.

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::OwnedFd;
use std::sync::{Mutex, PoisonError};

/// Where launchers name a job, or a step of one.
const JOB_VARIABLES: &[&str] = &[
    "PMIX_NAMESPACE",
    "OMPI_MCA_ess_base_jobid",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PALS_APID",
    "FLUX_JOB_ID",
];

/// Logs `text`, unless this process has warned of `topic` before, or another rank of its job on
/// this machine has.
#[cold]
pub(crate) fn warn_once(topic: &str, text: &str) {
    static SAID: Mutex<BTreeMap<String, Option<OwnedFd>>> = Mutex::new(BTreeMap::new());
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.contains_key(topic) || !polyrail_log::is_enabled(polyrail_log::tracing::Level::WARN) {
        return;
    }
    let claim = crate::discovery::is_launched().then(|| claim(topic));
    let is_first = !matches!(claim, Some(Err(rustix::io::Errno::ADDRINUSE)));
    said.insert(topic.to_owned(), claim.and_then(Result::ok));
    drop(said);
    match is_first {
        true => polyrail_log::warn!("{text}"),
        false => polyrail_log::info!("{text}"),
    }
}

/// The ranks race for one abstract socket name, which leaves nothing behind when its holder ends.
fn claim(topic: &str) -> rustix::io::Result<OwnedFd> {
    let job = Vec::from_iter(JOB_VARIABLES.iter().filter_map(std::env::var_os));
    // Where the job has no name, its ranks at least share their launcher.
    let launcher = job.is_empty().then(std::os::unix::process::parent_id);
    let mut hasher = DefaultHasher::new();
    (job, launcher, rustix::process::getuid().as_raw(), topic).hash(&mut hasher);
    let name = format!("polyrail-said-{:016x}", hasher.finish());
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    net::bind(
        &socket,
        &SocketAddrUnix::new_abstract_name(name.as_bytes())?,
    )?;
    Ok(socket)
}
