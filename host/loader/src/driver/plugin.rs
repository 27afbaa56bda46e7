//! A plugin's description, and what the host offers it.

use super::{Error, Result, Transport, TrustedEntry, table};
use crate::abi::{
    self, Bytes, LogLevel, LogTable, ModuleTable, SettingKind, SettingValue, Startup, Table,
    TableId, TableRef,
};
use std::sync::Arc;

/// A setting that a plugin declares.
#[derive(Clone, Debug)]
pub struct SettingInfo {
    /// Its name within the module.
    pub name: String,
    /// Its type.
    pub kind: SettingKind,
    /// Its default, as a user would type it.
    pub default: String,
    /// What it does.
    pub help: String,
}

/// A plugin whose module table passed the checks.
#[derive(Clone, Debug)]
pub struct Plugin {
    entry: TrustedEntry,
    /// The name it gives itself.
    pub name: String,
    /// Its own version.
    pub version: String,
    /// The settings it declares.
    pub settings: Vec<SettingInfo>,
    /// The names of its transports.
    pub transports: Vec<String>,
}

impl Plugin {
    /// Reads the module table. A mismatch has the status `INVALID`.
    pub fn new(entry: TrustedEntry) -> Result<Self> {
        // SAFETY: the trust in the entry covers the table and everything it points at.
        unsafe {
            let module = table::fetch::<ModuleTable>(entry, 0)?
                .ok_or_else(|| Error::invalid("its entry function gave no module table"))?;
            let settings = abi::array(module.settings, module.setting_count)
                .iter()
                .map(|setting| SettingInfo {
                    name: setting.name.to_text(),
                    kind: setting.kind,
                    default: setting.default_value.to_text(),
                    help: setting.help.to_text(),
                });
            let transports = abi::array(module.transports, module.transport_count);
            Ok(Self {
                entry,
                name: module.name.to_text(),
                version: module.version.to_text(),
                settings: settings.collect(),
                transports: transports.iter().map(|name| name.to_text()).collect(),
            })
        }
    }

    /// Checks the tables of the transport at `index` and starts it.
    ///
    /// `values` has one entry for each of [`settings`](Self::settings), in the form its kind gives.
    /// A mismatched table has the status `INVALID`, and a panic `PANICKED`.
    pub fn start(&self, index: usize, values: &[String]) -> Result<Arc<Transport>> {
        self.with_startup(values, |startup| Transport::start(self, index, startup))
            .map(Arc::new)
    }

    pub(super) fn table<T: Table>(&self, transport: usize) -> Result<Option<&'static T>> {
        table::fetch(self.entry, transport as u32)
    }

    pub(super) fn with_startup<R>(
        &self,
        values: &[String],
        start: impl FnOnce(&Startup) -> R,
    ) -> R {
        assert_eq!(
            values.len(),
            self.settings.len(),
            "each declared setting needs a value"
        );
        let settings =
            Vec::from_iter(
                self.settings
                    .iter()
                    .zip(values)
                    .map(|(setting, value)| SettingValue {
                        name: Bytes::of(setting.name.as_bytes()),
                        value: Bytes::of(value.as_bytes()),
                    }),
            );
        start(&Startup {
            host_table,
            settings: settings.as_ptr(),
            setting_count: settings.len(),
        })
    }
}

extern "C" fn host_table(id: TableId) -> TableRef {
    static LOG: LogTable = LogTable { log };
    if id == TableId::LOG {
        TableRef::of(&LOG)
    } else {
        TableRef::ABSENT
    }
}

unsafe extern "C" fn log(level: LogLevel, line: Bytes) {
    // SAFETY: the line is valid during the call.
    let line = String::from_utf8_lossy(unsafe { line.as_slice() });
    match level {
        LogLevel::ERROR => polyrail_log::error!("{line}"),
        LogLevel::WARN => polyrail_log::warn!("{line}"),
        LogLevel::INFO => polyrail_log::info!("{line}"),
        _ => polyrail_log::debug!("{line}"),
    }
}
