//! Starting one plugin's transports, and sorting their devices into used and left out.

use std::sync::Arc;

use polyrail_config::Config;

use crate::abi::{DeviceFlags, Status};
use crate::driver::{Device, DeviceMemory, Error, Plugin, Transport};
use crate::encryption;
use crate::filter::{Filter, Seen, device_names};
use crate::report::{Refusal, Skipped, State};

/// A usable, allowed device of a started transport.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resource {
    /// The module that offers it.
    pub module: String,
    /// The transport, which its other devices share.
    pub transport: Arc<Transport>,
    /// The device.
    pub device: Device,
}

/// What one plugin's transports came to.
#[derive(Default)]
pub struct Started {
    pub resources: Vec<Resource>,
    pub device_memory: Option<Arc<DeviceMemory>>,
    left_out: Vec<(String, String, Refusal)>,
    /// Why an encrypted transport was not started. Jobs that never asked for it hear nothing of it.
    idle: Option<Refusal>,
}

impl Started {
    /// Fails only if the plugin is at fault. `taken` is what earlier modules offer.
    pub fn new(
        plugin: &Plugin,
        values: &[String],
        config: &Config,
        taken: &[Resource],
        seen: &mut Seen,
    ) -> Result<Self, Refusal> {
        let mut started = Self::default();
        for (index, name) in plugin.transports.iter().enumerate() {
            let idle = (plugin.is_encrypted(index))
                .then(|| encryption::why_idle(config, &plugin.name, name));
            if let Some(reason) = idle.flatten() {
                started.idle = Some(Refusal::disabled(reason));
                continue;
            }
            // Peers know a transport only by its name.
            let rival = taken.iter().find(|other| other.transport.name() == name);
            let start = || match rival {
                Some(Resource { module, .. }) => Err(Error::unavailable(format!(
                    "the module {module} already offers the transport {name}"
                ))),
                None => plugin.start(index, values),
            };
            if let Some(transport) = started.attempt(name, config, seen, start)? {
                started.sort_devices(plugin, &transport, config, seen);
            }
        }
        // As in UCX, `transports` also covers an accelerator's memory, under its module's name.
        if plugin.has_device_memory() {
            let start = || match plugin.start_device_memory(values)? {
                Some(memory) if !memory.devices().is_empty() => Ok(memory),
                _ => Err(Error::unavailable("it found no accelerator")),
            };
            match Filter::setting(config, "gpu.modules").objection(&[&plugin.name]) {
                Some(reason) => (started.left_out).push((
                    plugin.name.clone(),
                    String::new(),
                    Refusal::disabled(reason),
                )),
                None => {
                    started.device_memory = started.attempt(&plugin.name, config, seen, start)?
                }
            }
        }
        Ok(started)
    }

    /// Runs `start` if `transports` allows `name`, and records why if nothing comes of it.
    fn attempt<T>(
        &mut self,
        name: &str,
        config: &Config,
        seen: &mut Seen,
        start: impl FnOnce() -> Result<T, Error>,
    ) -> Result<Option<T>, Refusal> {
        seen.transports.push(name.to_owned());
        let refusal = if let Some(reason) = Filter::transports(config).objection(&[name]) {
            seen.partial = true;
            Refusal::disabled(reason)
        } else {
            match start() {
                Ok(started) => return Ok(Some(started)),
                Err(error) if [Status::INVALID, Status::PANICKED].contains(&error.status()) => {
                    return Err(Refusal::rejected(error));
                }
                Err(error) => Refusal::unavailable(error),
            }
        };
        self.left_out
            .push((name.to_owned(), String::new(), refusal));
        Ok(None)
    }

    fn sort_devices(
        &mut self,
        plugin: &Plugin,
        transport: &Arc<Transport>,
        config: &Config,
        seen: &mut Seen,
    ) {
        let mut leave_out = |device: &str, refusal| {
            self.left_out
                .push((transport.name().to_owned(), device.to_owned(), refusal));
        };
        let devices = transport.devices();
        if devices.is_empty() {
            leave_out("", Refusal::unavailable("it found no device"));
        }
        // `devices = "eth0"` chooses a network; it does not mean "and no shared memory".
        let all = |flag| {
            devices
                .iter()
                .flatten()
                .all(|device| device.flags.contains(flag))
        };
        let is_local = all(DeviceFlags::INTRA_NODE) && !transport.has_manager();
        let filter = match Filter::devices(config) {
            filter if is_local => filter
                .exclusions()
                .and(Filter::setting(config, "local_devices")),
            filter if all(DeviceFlags::MANAGER_ONLY) => filter.exclusions(),
            filter => filter,
        };
        for device in devices {
            let name = device
                .as_ref()
                .map_or_else(|unusable| &unusable.name, |device| &device.name);
            seen.devices.push(name.clone());
            let usable = device.as_ref().ok();
            let in_clear = usable.and_then(|it| encryption::objection(config, transport, it));
            match (
                in_clear.or_else(|| filter.objection(&device_names(name))),
                device,
            ) {
                (_, Err(unusable)) => {
                    leave_out(&unusable.name, Refusal::unavailable(unusable.reason))
                }
                (Some(reason), Ok(device)) => leave_out(&device.name, Refusal::disabled(reason)),
                (None, Ok(device)) => self.resources.push(Resource {
                    module: plugin.name.clone(),
                    transport: transport.clone(),
                    device,
                }),
            }
        }
    }

    pub fn skipped(&self) -> Vec<Skipped> {
        let skipped = self
            .left_out
            .iter()
            .map(|(transport, device, refusal)| Skipped {
                transport: transport.clone(),
                device: device.clone(),
                reason: refusal.reason.clone(),
            });
        skipped.collect()
    }

    /// Why nothing is left of a module that offers something, if so.
    pub fn refusal(&self) -> Option<Refusal> {
        if !self.resources.is_empty() || self.device_memory.is_some() {
            return None;
        }
        // A usable device that a setting left out is the nearest miss, and a closed transport,
        // which may never have worked here, the farthest.
        let distance = |(_, device, refusal): &&(String, String, Refusal)| match (
            refusal.state == State::Disabled,
            device.is_empty(),
        ) {
            (true, false) => 0,
            (false, _) => 1,
            (true, true) => 2,
        };
        let Some((_, device, refusal)) = self.left_out.iter().min_by_key(distance) else {
            return self.idle.clone();
        };
        let mut refusal = refusal.clone();
        if !device.is_empty() {
            refusal.reason = format!("no device is left ({device}: {})", refusal.reason);
        }
        Some(refusal)
    }
}
