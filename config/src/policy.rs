//! A site's ceilings, which nothing that a user sets can raise.

use std::path::{Path, PathBuf};

use crate::allow::AllowList;
use crate::assignment::{Assignment, Origin, flat_name};
use crate::declared::ENCRYPTION;
use crate::error::ConfigError;
use crate::setting::Kind;
use crate::suggest::{is_slip, nearest};
use crate::value::Value;

const KEYS: [&str; 4] = [
    "policy.modules",
    "policy.plugin_dirs",
    "policy.devices",
    "policy.encryption",
];

/// The `[policy]` tables of all site files. Each file's ceiling holds: a later one cannot lift it.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    modules: Vec<(AllowList, Origin)>,
    devices: Vec<(AllowList, Origin)>,
    plugin_dirs: Vec<(Vec<PathBuf>, Origin)>,
    /// The first line that requires encryption.
    pub(crate) encryption: Option<Origin>,
}

impl Policy {
    /// Each ceiling on modules, with the line that set it.
    pub fn modules(&self) -> &[(AllowList, Origin)] {
        &self.modules
    }

    /// Each ceiling on devices, with the line that set it.
    pub fn devices(&self) -> &[(AllowList, Origin)] {
        &self.devices
    }

    /// Each ceiling on the places of plugins, with the line that set it.
    pub fn plugin_dirs(&self) -> &[(Vec<PathBuf>, Origin)] {
        &self.plugin_dirs
    }

    /// The line that forbids loading `plugin` from where it really is, if one does.
    pub fn forbids_location(&self, plugin: &Path) -> Option<&Origin> {
        let holds = |dir: &PathBuf| match (dir.canonicalize(), plugin.canonicalize()) {
            (Ok(dir), Ok(plugin)) => plugin.starts_with(dir),
            _ => false,
        };
        let mut ceilings = self.plugin_dirs.iter();
        let (_, origin) = ceilings.find(|(dirs, _)| !dirs.iter().any(holds))?;
        Some(origin)
    }

    /// Every ceiling as its key, value and origin.
    pub fn ceilings(&self) -> Vec<(&'static str, Value, &Origin)> {
        let modules = self
            .modules
            .iter()
            .map(|(list, at)| (KEYS[0], Value::List(list.clone()), at));
        let dirs = self
            .plugin_dirs
            .iter()
            .map(|(dirs, at)| (KEYS[1], Value::Paths(dirs.clone()), at));
        let devices = self
            .devices
            .iter()
            .map(|(list, at)| (KEYS[2], Value::List(list.clone()), at));
        let encryption = self.encryption.iter();
        let encryption = encryption.map(|at| (KEYS[3], Value::Text("required".into()), at));
        modules
            .chain(dirs)
            .chain(devices)
            .chain(encryption)
            .collect()
    }

    /// Whether `assignment` is meant as policy, even with the table's name misspelt.
    pub(crate) fn covers(assignment: &Assignment) -> bool {
        let name = assignment.name();
        let table = name.split('_').next().unwrap_or_default();
        is_slip(table, "policy") || table == "policies"
    }

    /// An unknown key is an error here, since skipping it would leave a door open.
    pub(crate) fn add(&mut self, assignment: &Assignment) -> Result<(), ConfigError> {
        let origin = assignment.origin.clone();
        let key = nearest(&assignment.key, KEYS).unwrap_or_default();
        if flat_name(key) != assignment.name() {
            let cause = format!("{} is not a policy; did you mean {key}?", assignment.key);
            return Err(ConfigError::Malformed { origin, cause });
        }
        let kind = if key == KEYS[1] {
            Kind::Paths
        } else if key == KEYS[3] {
            ENCRYPTION
        } else {
            Kind::AllowList
        };
        match assignment.parse(key, &kind)? {
            Value::Paths(dirs) => self.plugin_dirs.push((dirs, origin)),
            Value::List(list) if key == KEYS[0] => self.modules.push((list, origin)),
            Value::List(list) => self.devices.push((list, origin)),
            Value::Text(word) if word == "required" => _ = self.encryption.get_or_insert(origin),
            Value::Text(_) => {}
            other => unreachable!("{kind} gave {other:?}"),
        }
        Ok(())
    }
}
