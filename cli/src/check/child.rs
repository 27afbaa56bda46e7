//! The part of `polyrail check` that opens the plugin.

use std::fs::{File, Metadata};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use polyrail_config::{Config, KNOWN_MODULES, nearest};
use polyrail_conformance::{Outcome, Suite, Target};
use polyrail_loader::abi::{DeviceFlags, SettingKind};
use polyrail_loader::driver::SettingInfo;
use polyrail_loader::{Modules, State};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::Args;
use crate::{modules, output};

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// How long a connection manager may take to reach itself at one address.
pub const ADDRESS_TRIAL: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Answered with an [`Offer`].
    Describe,
    /// Answered with why the named case does not apply, or nothing if it passed.
    Run(Listed, String),
}

/// What there is to check.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub module: String,
    pub version: String,
    pub path: Option<String>,
    /// How long the module lets a peer be silent.
    pub silence: Duration,
    pub targets: Vec<Listed>,
}

/// A [`Target`] on its way between the processes.
#[derive(Clone, Serialize, Deserialize)]
pub enum Listed {
    /// With the address to listen on.
    Transport(String, [String; 2], IpAddr),
    Accelerator(String, u32),
}

impl From<&Listed> for Target {
    fn from(listed: &Listed) -> Self {
        match listed.clone() {
            Listed::Transport(name, devices, _) => Self::Transport { name, devices },
            Listed::Accelerator(module, index) => Self::Accelerator { module, index },
        }
    }
}

pub fn run(plugin: &str, job: &str, args: &Args) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // Rust programs ignore SIGPIPE. A C program that loads the plugin does not.
    // SAFETY: the default action runs no code of ours.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    // Whatever the plugin prints goes to standard error, and not into the answer.
    let answer = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    rustix::stdio::dup2_stdout(io::stderr())?;

    let explain = |error: anyhow::Error| format!("{error:#}");
    match serde_json::from_str(job)? {
        Job::Describe => serde_json::to_writer(answer, &describe(plugin, args).map_err(explain))?,
        Job::Run(target, case) => {
            let outcome = run_case(plugin, &target, &case, args);
            serde_json::to_writer(answer, &outcome.map_err(explain))?;
        }
    }
    Ok(())
}

fn describe(plugin: &str, args: &Args) -> Result<Offer> {
    let (config, modules) = load(plugin)?;
    for warning in config.warnings().iter().chain(modules.warnings()) {
        output::note(format_args!("polyrail: warning: {warning}"));
    }
    let offered = || (modules.resources().iter()).map(|it| (it.transport.name(), &it.device.name));
    let mut targets = Vec::new();
    for (resource, (transport, device)) in modules.resources().iter().zip(offered()) {
        let peer = args.peer.as_ref().unwrap_or(device);
        if offered().any(|other| other == (transport, peer)) {
            let devices = [device.clone(), peer.clone()];
            let (name, only_manages) = (transport.to_owned(), DeviceFlags::MANAGER_ONLY);
            let listen = args.listen.or_else(|| {
                let suite = Suite::loaded(modules.plugins()[0].clone()).config(config.clone());
                let suite = suite.transport(transport).devices(device, peer);
                resource
                    .device
                    .flags
                    .contains(only_manages)
                    .then(|| find_address(suite))?
            });
            targets.push(Listed::Transport(name, devices, listen.unwrap_or(LOOPBACK)));
        }
    }
    if let Some(peer) = &args.peer {
        ensure!(
            !targets.is_empty(),
            "it has no usable, allowed device named {peer}"
        );
    }
    for memory in modules.device_memory() {
        let indexes = 0..memory.devices().len() as u32;
        targets.extend(indexes.map(|index| Listed::Accelerator(memory.name().to_owned(), index)));
    }
    let loaded = modules
        .reports()
        .iter()
        .find(|it| it.state == State::Loaded);
    let path = loaded.and_then(|it| it.path.as_ref());
    Ok(Offer {
        module: modules.plugins()[0].name.clone(),
        version: modules.plugins()[0].version.clone(),
        path: path.map(|path| path.display().to_string()),
        silence: silence(&config, &modules),
        targets,
    })
}

/// The first of this machine's addresses at which a connection manager reaches itself. One for RDMA
/// has only those of its devices.
fn find_address(suite: Suite) -> Option<IpAddr> {
    let own = nix::ifaddrs::getifaddrs()
        .into_iter()
        .flatten()
        .filter_map(|it| {
            let address = it.address?;
            let v4 = address.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
            v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
        });
    let suite = suite.only("manager.ends").patience(ADDRESS_TRIAL);
    let works =
        |&ip: &IpAddr| (suite.clone().listen_on(ip).run(|_| ())).is_ok_and(|it| it.passed());
    [LOOPBACK]
        .into_iter()
        .chain(own.filter(|ip| !ip.is_loopback()))
        .find(works)
}

/// The module's setting `timeout`, if it has one.
fn silence(config: &Config, modules: &Modules) -> Duration {
    let plugin = &modules.plugins()[0];
    let is_it = |it: &SettingInfo| it.name == "timeout" && it.kind == SettingKind::DURATION;
    match plugin.settings.iter().any(is_it) {
        true => config
            .duration(&format!("{}.timeout", plugin.name))
            .min(Duration::from_secs(3600)),
        false => Duration::ZERO,
    }
}

fn run_case(plugin: &str, listed: &Listed, case: &str, args: &Args) -> Result<Option<String>> {
    let (config, modules) = load(plugin)?;
    let (target, patience) = (
        &Target::from(listed),
        args.patience(silence(&config, &modules)),
    );
    let suite = Suite::loaded(modules.plugins()[0].clone()).config(config);
    drop(modules);
    let suite = match *listed {
        Listed::Transport(.., listen) => suite.listen_on(listen).patience(patience),
        Listed::Accelerator(..) => suite.patience(patience),
    };
    let case = target.cases().find(|it| it.name == case);
    match suite.run_case(target, case.context("there is no such case")?) {
        Outcome::Passed => Ok(None),
        Outcome::NotApplicable(reason) => Ok(Some(reason)),
        Outcome::Failed(how) => Err(anyhow!(how)),
    }
}

/// Loads the one module as a program would, so that the settings and the site's policy apply.
fn load(plugin: &str) -> Result<(Config, Modules)> {
    let mut config = Config::load()?;
    let is_file = plugin.contains('/') || plugin.contains('.');
    let file = is_file
        .then(|| plugin.into())
        .or_else(|| just_built(plugin, &config));
    let file = file.map(path::absolute).transpose()?;
    let name = match &file {
        Some(file) => search_beside(file, &mut config)?,
        None => plugin,
    };
    let is_plain = |c: char| c.is_alphanumeric() || c == '_' || c == '-';
    ensure!(
        !name.is_empty() && name.chars().all(is_plain) && !name.eq_ignore_ascii_case("all"),
        "give the name of one module, or the path of its file"
    );
    if !config.list("modules").allows(name) {
        let origin = config
            .entry("modules")
            .map(|entry| entry.origin.to_string());
        bail!(
            "it is disabled by `modules`, from {}",
            origin.unwrap_or_default()
        );
    }
    config.set("modules", name)?;
    let modules = modules::find(&mut config)?;

    // Only the first copy counts: a later one that loads must not pass for a damaged file.
    let reports = modules.reports();
    let Some(first) = reports.iter().find(|it| it.name.eq_ignore_ascii_case(name)) else {
        let near = nearest(name, reports.iter().map(|it| it.name.as_str()));
        let hint = near.map(|near| format!("; did you mean {near:?}?"));
        bail!("no module has that name{}", hint.unwrap_or_default());
    };
    ensure!(
        first.state == State::Loaded,
        "it is {}: {}",
        first.state,
        first.reason
    );
    if let Some(file) = file {
        let found = first
            .path
            .as_ref()
            .and_then(|path| path.canonicalize().ok());
        ensure!(
            found == Some(file.canonicalize()?),
            "its directory cannot be part of plugin_path, which `:` and `,` divide"
        );
    }
    Ok((config, modules))
}

/// The newest build of a module in the working directory or its folder there, unless `plugin_path`
/// says where to look or the module is one of Polyrail's own.
fn just_built(name: &str, config: &Config) -> Option<PathBuf> {
    if !config.paths("plugin_path").is_empty() || KNOWN_MODULES.iter().any(|it| it.0 == name) {
        return None;
    }
    let outputs = |project: &str| {
        ["", "target/debug", "target/release"].map(|dir| Path::new(project).join(dir))
    };
    let files = [".", name]
        .into_iter()
        .flat_map(outputs)
        .map(|dir| dir.join(format!("libpolyrail_{name}.so")));
    // In a folder that others may write to, a file of that name need not be the user's.
    let is_own = |it: &Metadata| it.uid() == rustix::process::geteuid().as_raw();
    let dated = files
        .filter_map(|file| Some((file.metadata().ok().filter(is_own)?.modified().ok()?, file)));
    Some(dated.max()?.1)
}

/// Puts a file's directory first in the search, and gives its module's name.
fn search_beside<'a>(file: &'a Path, config: &mut Config) -> Result<&'a str> {
    file.metadata()?;
    let name = file.file_name().and_then(|name| name.to_str());
    let name = name.and_then(|name| name.strip_prefix("libpolyrail_")?.strip_suffix(".so"));
    let directory = file.parent().unwrap_or(file).to_string_lossy();
    config.set("plugin_path", &directory)?;
    name.context("a plugin's file is named libpolyrail_<name>.so")
}
