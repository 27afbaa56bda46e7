//! Loading every module that is found and allowed.

use std::sync::Arc;

use polyrail_config::{Config, ConfigError};

use crate::driver::{DeviceMemory, Plugin, TrustedEntry};
use crate::filter::{Filter, Seen, no_such_module};
use crate::report::{ModuleReport, Refusal, Skipped, State};
use crate::search::{self, Candidate};
use crate::start::{Resource, Started};
use crate::{dylib, plugin_settings};

/// Why Polyrail cannot start. A bad plugin alone is never the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// A module's setting has a bad value.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// A module in `modules.required` did not load.
    #[error("the module {name} is in modules.required, from {origin}, but is {problem}")]
    Required {
        /// The module.
        name: String,
        /// Where it was required.
        origin: String,
        /// Its state and reason.
        problem: String,
    },
}

/// The modules of one context, and an account of all that was left out.
#[derive(Debug, Default)]
pub struct Modules {
    reports: Vec<ModuleReport>,
    resources: Vec<Resource>,
    device_memory: Vec<Arc<DeviceMemory>>,
    skipped: Vec<Skipped>,
    plugins: Vec<Plugin>,
    warnings: Vec<String>,
}

impl Modules {
    /// Finds, checks and starts the modules, declaring their settings in `config`.
    ///
    /// `builtins` are the plugins linked into this binary, by name.
    pub fn load(config: &mut Config, builtins: &[(&str, TrustedEntry)]) -> Result<Self, LoadError> {
        let modules = Self::survey(config, builtins)?;
        modules.check_required(config)?;
        Ok(modules)
    }

    /// Like [`load`](Self::load) without `modules.required`, for showing why a module is missing.
    pub fn survey(
        config: &mut Config,
        builtins: &[(&str, TrustedEntry)],
    ) -> Result<Self, LoadError> {
        polyrail_log::show(config.text("log"));
        let found = search::find(config, builtins);
        let mut modules = Self {
            warnings: found.warnings,
            ..Self::default()
        };
        let mut seen = Seen::default();
        for (name, candidates) in &found.modules {
            config.note_module(name);
            seen.modules.push(name.clone());
            if let Some(reason) = Filter::modules(config).objection(&[name]) {
                if !candidates.is_empty() {
                    // Its transports cannot be known, but one most likely has its name.
                    seen.transports.push(name.clone());
                    seen.partial = true;
                }
                modules.report(name, candidates.first(), Err(Refusal::disabled(reason)));
            } else if candidates.is_empty() {
                let searched: Vec<_> = found
                    .directories
                    .iter()
                    .map(|dir| dir.to_string_lossy())
                    .collect();
                let reason = format!(
                    "not installed: no libpolyrail_{name}.so in {}",
                    searched.join(", ")
                );
                modules.report(name, None, Err(Refusal::unavailable(reason)));
            } else {
                modules.load_first_usable(name, candidates, config, &mut seen)?;
            }
        }
        modules.warnings.extend(seen.warnings(config));
        Ok(modules)
    }

    fn load_first_usable(
        &mut self,
        name: &str,
        candidates: &[Candidate],
        config: &mut Config,
        seen: &mut Seen,
    ) -> Result<(), ConfigError> {
        let mut skipped = Vec::new();
        for candidate in candidates {
            let (plugin, started) = match self.start(name, candidate, config, seen)? {
                Ok(started) => started,
                Err(refusal) => {
                    self.report(name, Some(candidate), Err(refusal));
                    continue;
                }
            };
            skipped = started.skipped();
            match started.refusal() {
                Some(refusal) => {
                    // A setting that leaves out this copy leaves out the next one too.
                    let is_final = refusal.state == State::Disabled;
                    self.report(name, Some(candidate), Err(refusal));
                    if is_final {
                        break;
                    }
                }
                None => {
                    self.report(
                        name,
                        Some(candidate),
                        Ok(summary(&plugin, candidate, &started)),
                    );
                    self.resources.extend(started.resources);
                    self.device_memory.extend(started.device_memory);
                    self.plugins.push(plugin);
                    break;
                }
            }
        }
        self.skipped.extend(skipped);
        Ok(())
    }

    /// The outer error is the user's, and stops everything; the inner one is the plugin's.
    fn start(
        &self,
        name: &str,
        candidate: &Candidate,
        config: &mut Config,
        seen: &mut Seen,
    ) -> Result<Result<(Plugin, Started), Refusal>, ConfigError> {
        let plugin = match open(name, candidate, config) {
            Ok(plugin) => plugin,
            Err(refusal) => return Ok(Err(refusal)),
        };
        let values = match plugin_settings(config, &plugin) {
            Err(error @ ConfigError::Declaration { .. }) => {
                return Ok(Err(Refusal::rejected(error)));
            }
            values => values?,
        };
        let started = Started::new(&plugin, &values, config, &self.resources, seen);
        Ok(started.map(|started| (plugin, started)))
    }

    fn report(
        &mut self,
        name: &str,
        candidate: Option<&Candidate>,
        outcome: Result<String, Refusal>,
    ) {
        let (state, reason) = match outcome {
            Ok(summary) => (State::Loaded, summary),
            Err(Refusal { state, reason }) => (state, reason),
        };
        let path = candidate.and_then(Candidate::path);
        polyrail_log::debug!("the module {name} is {state}: {reason}");
        if state == State::Rejected {
            let what = path.map_or(name.into(), |path| path.to_string_lossy());
            self.warnings
                .push(format!("the plugin {what} is rejected: {reason}"));
        }
        self.reports.push(ModuleReport {
            name: name.to_owned(),
            state,
            reason,
            path: path.map(Into::into),
        });
    }

    /// Fails for the first module in `modules.required` that is not loaded.
    pub fn check_required(&self, config: &Config) -> Result<(), LoadError> {
        let key = "modules.required";
        for name in config.names(key) {
            let mut attempts = self
                .reports
                .iter()
                .filter(|report| report.name.eq_ignore_ascii_case(name));
            let problem = match attempts.next_back() {
                Some(ModuleReport {
                    state: State::Loaded,
                    ..
                }) => continue,
                Some(ModuleReport { state, reason, .. }) => format!("{state}: {reason}"),
                None => {
                    no_such_module(name, self.reports.iter().map(|report| report.name.as_str()))
                }
            };
            let origin = config.entry(key).map(|entry| entry.origin.to_string());
            return Err(LoadError::Required {
                name: name.clone(),
                origin: origin.unwrap_or_default(),
                problem,
            });
        }
        Ok(())
    }

    /// What became of each module, Polyrail's own first.
    pub fn reports(&self) -> &[ModuleReport] {
        &self.reports
    }

    /// Each usable, allowed device of each transport.
    pub fn resources(&self) -> &[Resource] {
        &self.resources
    }

    /// The started memory of each module that found an accelerator.
    pub fn device_memory(&self) -> &[Arc<DeviceMemory>] {
        &self.device_memory
    }

    /// The transports and devices of opened plugins that are left out. A module that was never
    /// opened appears only in [`reports`](Self::reports).
    pub fn skipped(&self) -> &[Skipped] {
        &self.skipped
    }

    /// The plugins whose state is [`State::Loaded`].
    pub fn plugins(&self) -> &[Plugin] {
        &self.plugins
    }

    /// Rejected plugins, unreadable directories and names that match nothing. Misspelt keys are in
    /// [`Config::warnings`].
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn open(name: &str, candidate: &Candidate, config: &Config) -> Result<Plugin, Refusal> {
    match candidate {
        Candidate::BuiltIn(entry) => dylib::describe(name, *entry),
        Candidate::Installed(path) => dylib::open(path),
        Candidate::Added(path) => match config.policy().forbids_location(path) {
            Some(origin) => Err(Refusal::disabled(format!(
                "it is outside policy.plugin_dirs, from {origin}"
            ))),
            None => dylib::open(path),
        },
    }
}

/// Such as `version 1.0; rc on 2 devices, ud on mlx5_0:1`.
fn summary(plugin: &Plugin, candidate: &Candidate, started: &Started) -> String {
    let same_transport = |a: &Resource, b: &Resource| a.transport.name() == b.transport.name();
    let offers = started
        .resources
        .chunk_by(same_transport)
        .map(|devices| match devices {
            [only] => format!("; {} on {}", only.transport.name(), only.device.name),
            _ => format!(
                "; {} on {} devices",
                devices[0].transport.name(),
                devices.len()
            ),
        });
    let accelerators = started
        .device_memory
        .iter()
        .flat_map(|memory| memory.devices());
    let offers = offers.chain(accelerators.map(|device| format!("; memory of {}", device.name)));
    let how = if candidate.path().is_none() {
        "built in, "
    } else {
        ""
    };
    format!(
        "{how}version {}{}",
        plugin.version,
        String::from_iter(offers)
    )
}
