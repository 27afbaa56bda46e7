//! The findings about settings that do nothing, and about slips in the site's policy.

use std::collections::BTreeMap;

use polyrail_config::{Config, Origin};
use polyrail_loader::{Filter, Modules, State, device_names};

use super::{Findings, Level};

pub fn settings(findings: &mut Findings, config: &Config, modules: &Modules) {
    let before = findings.0.len();
    let rejections = modules
        .reports()
        .iter()
        .filter(|it| it.state == State::Rejected);
    let is_new = |text: &&String| !rejections.clone().any(|it| text.ends_with(&it.reason));
    for warning in (config.warnings().iter()).chain(modules.warnings().iter().filter(is_new)) {
        findings.add(Level::Note, "settings", warning);
    }
    // A ucx.conf may hold hundreds, and still serves UCX.
    let mut in_ucx_files = BTreeMap::<String, usize>::new();
    for unused in config.unused() {
        let (name, origin, reason) = (unused.name, unused.origin, unused.reason);
        match origin {
            Origin::File { path, .. } if name.starts_with("UCX_") => {
                *in_ucx_files.entry(path).or_default() += 1
            }
            _ => {
                let text = format!("{name} has no effect: {reason}; remove it from {origin}");
                findings.add(Level::Note, "settings", text);
            }
        }
    }
    for (path, count) in in_ucx_files {
        let text = format!(
            "{count} of the settings in {path} have no effect; `polyrail config` lists them"
        );
        findings.add(Level::Note, "settings", text);
    }
    for file in config.passed_over() {
        let text = format!(
            "{} is passed over: only files that end in .toml and are not hidden are read; rename or remove it",
            file.display()
        );
        findings.add(Level::Note, "settings", text);
    }
    if findings.0.len() == before {
        findings.add(Level::Ok, "settings", "each one has an effect");
    }
}

/// A pattern that matches nothing may be meant for other machines, or may leave a door open.
pub fn policy(findings: &mut Findings, config: &Config, modules: &Modules) {
    let used = modules.resources().iter().map(|it| it.device.name.clone());
    let skipped = modules.skipped().iter().map(|it| it.device.clone());
    // The policy also binds sockets, and holds for transports that this user has left out.
    let folders = ["/sys/class/net", "/sys/class/infiniband"].map(std::fs::read_dir);
    let present = folders.into_iter().flatten().flatten().flatten();
    let present = present.map(|entry| entry.file_name().to_string_lossy().into_owned());
    let devices = Vec::from_iter(
        used.chain(skipped)
            .chain(present)
            .filter(|it| !it.is_empty()),
    );
    let devices = Vec::from_iter(devices.iter().flat_map(|name| device_names(name)));
    let names = Vec::from_iter(modules.reports().iter().map(|it| &*it.name));

    let mut slips = Filter::devices(config).ceilings().idle("device", &devices);
    slips.extend(Filter::modules(config).ceilings().idle("module", &names));
    for (directories, origin) in config.policy().plugin_dirs() {
        let missing = directories.iter().filter(|dir| !dir.is_dir());
        slips.extend(missing.map(|dir| {
            format!(
                "{origin}: in policy.plugin_dirs, {} is no directory",
                dir.display()
            )
        }));
    }
    if slips.is_empty() && !config.policy().ceilings().is_empty() {
        findings.add(Level::Ok, "policy", "each pattern matches something here");
    }
    for slip in slips {
        findings.0.retain(|earlier| earlier.text != slip);
        findings.add(Level::Note, "policy", slip);
    }
}
