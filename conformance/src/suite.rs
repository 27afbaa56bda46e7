//! Choosing what to check, and running the cases.

use crate::rig::{Rig, Subject};
use crate::{Case, Finding, Outcome, Report, Target};
use polyrail_config::Config;
use polyrail_loader::abi::Status;
use polyrail_loader::driver::{Error, Plugin, Result, TrustedEntry};
use std::net::{IpAddr, Ipv4Addr};
use std::{path::Path, time::Duration};

/// The cases to run on a plugin. By default: all, on every usable device of every transport.
#[derive(Clone, Debug)]
#[must_use = "a suite does nothing until it is run"]
pub struct Suite {
    plugin: Result<Plugin>,
    config: Config,
    overrides: Vec<(String, String)>,
    transport: Option<String>,
    devices: Option<[String; 2]>,
    listen_on: IpAddr,
    prefix: String,
    patience: Duration,
}

impl Suite {
    /// For a plugin that is linked into this program, as `polyrail_plugin_api::entry!` gives it.
    ///
    /// It takes no bare function, since it follows the pointers that the function gives:
    ///
    /// ```compile_fail,E0308
    /// # use polyrail_loader::abi;
    /// extern "C" fn entry(_: abi::TableId, _: u32) -> abi::TableRef {
    ///     abi::TableRef::of(&0_u8)
    /// }
    /// let _ = polyrail_conformance::Suite::linked(entry);
    /// ```
    pub fn linked(entry: TrustedEntry) -> Self {
        Self::with(Plugin::new(entry))
    }

    /// For a file named `libpolyrail_<name>.so`.
    pub fn file(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        let opened = polyrail_loader::open(path);
        Self::with(
            opened.map_err(|refusal| Error::invalid(format!("{}: {refusal}", path.display()))),
        )
    }

    /// For a plugin that is already open.
    #[doc(hidden)]
    pub fn loaded(plugin: Plugin) -> Self {
        Self::with(Ok(plugin))
    }

    fn with(plugin: Result<Plugin>) -> Self {
        Self {
            plugin,
            config: Config::defaults(),
            overrides: Vec::new(),
            transport: None,
            devices: None,
            listen_on: Ipv4Addr::LOCALHOST.into(),
            prefix: String::new(),
            patience: Duration::from_secs(60),
        }
    }

    /// Changes a setting, named without the module's prefix and written as a user would.
    /// The others keep their defaults, whatever the environment says.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.overrides.push((name.to_owned(), value.to_string()));
        self
    }

    /// Takes the settings from `config` instead of their defaults.
    pub fn config(mut self, config: Config) -> Self {
        self.config = config;
        self
    }

    /// Checks only this transport.
    pub fn transport(mut self, name: &str) -> Self {
        self.transport = Some(name.to_owned());
        self
    }

    /// Checks only this device, with both ends on it.
    pub fn device(self, name: &str) -> Self {
        self.devices(name, name)
    }

    /// Checks only connections from the device `near` to the device `far`.
    pub fn devices(mut self, near: &str, far: &str) -> Self {
        self.devices = Some([near, far].map(str::to_owned));
        self
    }

    /// The address of this machine that a connection manager listens on; by default 127.0.0.1.
    pub fn listen_on(mut self, address: IpAddr) -> Self {
        self.listen_on = address;
        self
    }

    /// Runs only the cases whose names start with `prefix`.
    pub fn only(mut self, prefix: &str) -> Self {
        prefix.clone_into(&mut self.prefix);
        self
    }

    /// How long to wait for something that must happen; by default a minute.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = patience;
        self
    }

    /// Runs the cases, as a test does.
    ///
    /// # Panics
    /// Unless at least one case passes and none fails.
    #[track_caller]
    pub fn assert(&self) -> Report {
        let report = match self.run(|_| ()) {
            Ok(report) => report,
            Err(error) => panic!("the conformance suite cannot run: {error}"),
        };
        let failures = report.findings.iter();
        let failures = failures.filter(|found| matches!(found.outcome, Outcome::Failed(_)));
        let failures = String::from_iter(failures.map(|found| format!("\n{found}")));
        assert!(report.passed(), "{report}{failures}");
        report
    }

    /// Runs the cases, showing `each` finding as it is made.
    pub fn run(&self, mut each: impl FnMut(&Finding)) -> Result<Report> {
        let mut report = Report::default();
        for target in self.targets()? {
            for case in target
                .cases()
                .filter(|case| case.name.starts_with(&self.prefix))
            {
                let finding = Finding {
                    outcome: self.run_case(&target, case),
                    target: target.clone(),
                    case,
                };
                each(&finding);
                report.findings.push(finding);
            }
        }
        Ok(report)
    }

    /// What the cases would run on. Finding nothing is an error that gives each reason.
    pub fn targets(&self) -> Result<Vec<Target>> {
        let (plugin, values) = self.plugin()?;
        let (mut targets, mut reasons) = (Vec::new(), Vec::new());
        for (index, name) in plugin.transports.iter().enumerate() {
            if self.transport.as_ref().is_some_and(|only| only != name) {
                reasons.push(format!("{name} was not asked for"));
                continue;
            }
            let devices = match plugin.start(index, &values) {
                Ok(transport) => transport.devices(),
                Err(error) if error.status() == Status::UNAVAILABLE => {
                    reasons.push(format!("{name}: {error}"));
                    continue;
                }
                Err(error) => return Err(error),
            };
            let mut usable = Vec::new();
            for device in devices {
                match device {
                    Ok(device) => usable.push(device.name),
                    Err(it) => reasons.push(format!("{name}/{}: {}", it.name, it.reason)),
                }
            }
            reasons.push(format!("{name} has the usable devices {usable:?}"));
            let pairs = match &self.devices {
                Some(pair) if pair.iter().all(|it| usable.contains(it)) => vec![pair.clone()],
                Some(_) => Vec::new(),
                None => Vec::from_iter(usable.into_iter().map(|it| [it.clone(), it])),
            };
            targets.extend(pairs.into_iter().map(|devices| Target::Transport {
                name: name.clone(),
                devices,
            }));
        }
        if self.transport.is_none() && self.devices.is_none() {
            match plugin.start_device_memory(&values) {
                Ok(Some(memory)) => targets.extend(Target::accelerators(&memory)),
                Ok(None) => reasons.push("it has no device memory".to_owned()),
                Err(error) if error.status() == Status::UNAVAILABLE => {
                    reasons.push(error.to_string())
                }
                Err(error) => return Err(error),
            }
        }
        if targets.is_empty() {
            let reasons = reasons.join("; ");
            return Err(Error::unavailable(format!("nothing to check: {reasons}")));
        }
        Ok(targets)
    }

    /// Runs one case on transports started for it alone.
    #[doc(hidden)]
    pub fn run_case(&self, target: &Target, case: &Case) -> Outcome {
        if !target.cases().any(|it| it.name == case.name) {
            return Outcome::NotApplicable("it is about another kind of target".to_owned());
        }
        let (plugin, values) = match self.plugin() {
            Ok(found) => found,
            Err(error) => return Outcome::Failed(error.to_string()),
        };
        let subject = Subject {
            plugin: plugin.clone(),
            values,
            target: target.clone(),
            listen_on: self.listen_on,
            patience: self.patience,
        };
        Rig::run(subject, case.run).into()
    }

    fn plugin(&self) -> Result<(&Plugin, Vec<String>)> {
        let plugin = self.plugin.as_ref().map_err(Error::clone)?;
        let mut config = self.config.clone();
        config.note_module(&plugin.name);
        for (name, value) in &self.overrides {
            let key = format!("{}.{name}", plugin.name);
            if !plugin.settings.iter().any(|setting| setting.name == *name) {
                return Err(Error::invalid(format!("{key} is not declared")));
            }
            config.set(&key, value).map_err(Error::invalid)?;
        }
        let values = polyrail_loader::plugin_settings(&mut config, plugin);
        Ok((plugin, values.map_err(Error::invalid)?))
    }
}
