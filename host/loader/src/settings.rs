//! A plugin's settings, between the ABI's form and the configuration's.

use polyrail_config::{Config, ConfigError, Entry, Kind, Setting, Value};

use crate::abi::SettingKind;
use crate::driver::{Plugin, SettingInfo};

/// Declares the plugin's settings in `config`, and gives their values as [`Plugin::start`] takes them.
pub fn plugin_settings(config: &mut Config, plugin: &Plugin) -> Result<Vec<String>, ConfigError> {
    let declared: Vec<_> = plugin.settings.iter().map(declaration).collect();
    config.declare(&plugin.name, &declared)?;
    let keys = declared
        .iter()
        .map(|setting| format!("{}.{}", plugin.name, setting.name));
    keys.filter_map(|key| config.entry(&key))
        .map(abi_text)
        .collect()
}

fn declaration(setting: &SettingInfo) -> Setting {
    Setting {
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
    }
}

fn abi_text(entry: &Entry) -> Result<String, ConfigError> {
    match (&entry.value, &entry.default) {
        (_, Value::Size(None)) => Err(ConfigError::Declaration {
            key: entry.setting.name.to_string(),
            cause: "whose default must be a number of bytes".to_owned(),
        }),
        // The ABI has no `auto`, and a plugin's own choice is its default.
        (Value::Size(Some(bytes)), _) | (Value::Size(None), Value::Size(Some(bytes))) => {
            Ok(bytes.to_string())
        }
        (Value::Duration(time), _) => Ok(time.as_nanos().to_string()),
        (value, _) => Ok(value.to_string()),
    }
}
