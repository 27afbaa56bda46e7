//! What a job expected and did not get, each in one line with the cause and the fix.

use polyrail_config::{Config, GPU_MODULES, KNOWN_MODULES, LOCAL_MODULE};

use crate::abi::DeviceFlags;
use crate::modules::{LoadError, Modules};
use crate::report::{ModuleReport, State};

/// Whether `transports` asks for no way to another worker.
fn wants_self_alone(config: &Config) -> bool {
    (config.list("transports")).is_within(&[&["self"], GPU_MODULES].concat())
}

impl Modules {
    /// The last attempt at a module, which is the one that counts.
    pub(crate) fn outcome(&self, module: &str) -> Option<&ModuleReport> {
        let mut attempts = self.reports().iter();
        attempts.rfind(|report| report.name.eq_ignore_ascii_case(module))
    }

    fn has_started(&self, transport: &str) -> bool {
        let networks = self.resources().iter().map(|it| it.transport.name());
        let mut names = networks.chain(self.device_memory().iter().map(|it| it.name()));
        names.any(|name| name.eq_ignore_ascii_case(transport))
    }

    /// Why a transport has no device, unless nothing is known by that name.
    fn why_absent(&self, transport: &str) -> Option<String> {
        let listed = self.offered.iter().find(|(_, name)| name == transport);
        let known = KNOWN_MODULES.iter().find(|it| it.1.contains(&transport));
        let module = (listed.map(|it| &*it.0)).or(known.map(|it| it.0));
        let report = self.outcome(module.unwrap_or(transport))?;
        let mut skipped = self.skipped().iter();
        Some(match skipped.find(|it| it.transport == transport) {
            _ if report.state != State::Loaded => {
                format!(
                    "the module {} is {}: {}",
                    report.name, report.state, report.reason
                )
            }
            Some(it) if it.device.is_empty() => it.reason.clone(),
            Some(it) => format!("no device is left ({}: {})", it.device, it.reason),
            None => return None,
        })
    }

    /// The transports that were asked for by name and did not start, grouped by their cause.
    pub(crate) fn named_and_absent(&self, config: &Config) -> Vec<(String, String)> {
        let mut groups = Vec::<(String, String)>::new();
        for name in config.named_transports() {
            let Some(cause) = self.why_absent(name).filter(|_| !self.has_started(name)) else {
                continue;
            };
            match groups.iter_mut().find(|group| group.1 == cause) {
                Some((names, _)) => *names += &format!(" and {name}"),
                None => groups.push((name.to_owned(), cause)),
            }
        }
        groups
    }

    /// Fails if no device leads to another worker, unless that is what was asked for.
    pub fn check_any_transport(&self, config: &Config) -> Result<(), LoadError> {
        let mut devices = self.resources().iter().map(|it| it.device.flags);
        if wants_self_alone(config) || devices.any(|it| !it.contains(DeviceFlags::MANAGER_ONLY)) {
            return Ok(());
        }
        if let Some(searched) = &self.searched_in_vain {
            return Err(LoadError::NoTransport(format!(
                "there is no plugin in {searched}; copy those of Polyrail's lib/polyrail there, or name that directory in POLYRAIL_PLUGIN_PATH"
            )));
        }
        let named = self.named_and_absent(config).into_iter();
        let mut causes =
            Vec::from_iter(named.map(|(names, cause)| format!("for {names}, {cause}")));
        if causes.is_empty() {
            let carriers = self.reports().iter();
            for report in carriers.filter(|it| !GPU_MODULES.contains(&&*it.name)) {
                let cause = format!("{} is {}: {}", report.name, report.state, report.reason);
                if !causes.iter().any(|it| it.ends_with(&report.reason)) {
                    causes.push(cause);
                }
            }
        }
        let other = match config.encryption_required() {
            Some(_) => "an encrypted transport, such as tls",
            None => "another transport, such as tcp",
        };
        Err(LoadError::NoTransport(format!(
            "{}; mend that, or allow {other}",
            causes.join("; ")
        )))
    }

    /// Why the module for peers on one machine is not loaded, unless a setting asked for that.
    pub fn why_no_local(&self, config: &Config) -> Option<String> {
        let report = self.outcome(LOCAL_MODULE)?;
        let by_policy = report.reason.contains(" policy.");
        let is_wanted = config.list("transports").allows(LOCAL_MODULE)
            && (report.state != State::Disabled || by_policy);
        (is_wanted && report.state != State::Loaded)
            .then(|| format!("{} is {}: {}", report.name, report.state, report.reason))
    }
}
