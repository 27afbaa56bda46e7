//! Getting a plugin and the values of its settings.

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use polyrail_config::{Config, Kind, Setting, Value};
use polyrail_loader::abi::{Entry, SettingKind};
use polyrail_loader::driver::{Error, Plugin, Result};
use std::path::Path;

pub(crate) fn file(path: &Path) -> Result<Plugin> {
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let name = file
        .strip_prefix("libpolyrail_")
        .and_then(|rest| rest.strip_suffix(".so"))
        .ok_or_else(|| Error::invalid(format!("{file} is not named libpolyrail_<name>.so")))?;
    // SAFETY: the caller chose to run this plugin, and it is never unloaded.
    unsafe {
        let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL).map_err(Error::invalid)?;
        let library = std::mem::ManuallyDrop::new(library);
        let symbol = format!("polyrail_plugin_{name}_v1");
        let entry = library.get::<Entry>(symbol.as_bytes());
        Plugin::new(*entry.map_err(Error::invalid)?)
    }
}

/// The value of each declared setting: its default, unless `overrides` names it.
pub(crate) fn values(plugin: &Plugin, overrides: &[(String, String)]) -> Result<Vec<String>> {
    let declared = Vec::from_iter(plugin.settings.iter().map(|setting| Setting {
        name: setting.name.clone().into(),
        kind: match setting.kind {
            SettingKind::BOOL => Kind::Bool,
            SettingKind::INTEGER => Kind::Integer,
            SettingKind::SIZE => Kind::Size,
            SettingKind::DURATION => Kind::Duration,
            _ => Kind::Text,
        },
        default: setting.default.clone().into(),
        help: setting.help.clone().into(),
    }));
    let key = |name: &str| format!("{}.{name}", plugin.name);
    let mut config = Config::defaults();
    config
        .declare(&plugin.name, &declared)
        .map_err(Error::invalid)?;
    for (name, value) in overrides {
        if !declared.iter().any(|setting| setting.name == *name) {
            return Err(Error::invalid(format!("{} is not declared", key(name))));
        }
        config.set(&key(name), value).map_err(Error::invalid)?;
    }
    let entries = declared
        .iter()
        .filter_map(|it| config.entry(&key(&it.name)));
    Ok(Vec::from_iter(entries.map(|entry| match &entry.value {
        Value::Size(Some(bytes)) => bytes.to_string(),
        Value::Duration(time) => time.as_nanos().to_string(),
        value => value.to_string(),
    })))
}
