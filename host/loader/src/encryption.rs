//! Which transports may run: encrypted ones only on request, and no others where that is required.

use polyrail_config::{Config, Entry, Origin};

use crate::Modules;
use crate::abi::DeviceFlags;
use crate::driver::{Device, Transport};

/// Why an encrypted transport does not start, if nobody has asked for it.
pub fn why_idle(config: &Config, module: &str, transport: &str) -> Option<String> {
    let is_asked_for = config.encryption_required().is_some()
        || config.named_transports().contains(&transport)
        || config.list("modules").wanted().any(|name| name == module)
        || (config.names("modules.required").iter()).any(|name| name == module);
    (!is_asked_for).then(|| {
        format!("it starts only on request: name {transport} in `transports`, or set encryption = \"required\"")
    })
}

/// Why a device is left out because what it carries could leave the machine in the clear.
pub(crate) fn objection(config: &Config, transport: &Transport, device: &Device) -> Option<String> {
    // A connection manager reaches any address, whichever device it was opened on.
    let stays = device.flags.contains(DeviceFlags::INTRA_NODE) && !transport.has_manager();
    in_clear(config).filter(|_| !stays && !transport.is_encrypted())
}

/// Why a network that does not encrypt is left out, if encryption is required.
pub fn in_clear(config: &Config) -> Option<String> {
    let demand = config.encryption_required()?;
    Some(format!("it does not encrypt, and is left out by {demand}"))
}

impl Modules {
    /// A warning, if someone has set up an encrypted transport that has not started.
    pub fn encryption_set_up_in_vain(&self, config: &Config) -> Option<String> {
        let entries = config.entries();
        let name = |entry: &Entry| Some(entry.setting.name.split_once('.')?.1.to_owned());
        // A value that was inherited from another module was not meant for this one.
        let is_own = |entry: &Entry| {
            let is_twin = |it: &&&Entry| it.origin == entry.origin && name(it) == name(entry);
            entry.origin != Origin::Default && entries.iter().filter(is_twin).count() == 1
        };
        self.opened().iter().find_map(|(plugin, _)| {
            let index = (0..plugin.transports.len()).find(|&it| plugin.is_encrypted(it))?;
            let why = why_idle(config, &plugin.name, &plugin.transports[index])?;
            let is_set = |it: &&&Entry| it.module.as_ref() == Some(&plugin.name) && is_own(it);
            let key = &entries.iter().find(is_set)?.setting.name;
            Some(format!(
                "{key} is set, but connections by socket address are not encrypted, as {why}"
            ))
        })
    }
}
