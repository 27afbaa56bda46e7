//! Loading every module that is found and allowed.

use std::sync::Arc;

use polyrail_config::{Config, ConfigError};

use crate::driver::{DeviceMemory, Plugin, TrustedEntry};
use crate::filter::{Filter, Seen, no_such_module};
use crate::report::{Detail, ModuleReport, Refusal, Skipped, State};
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
    /// Nothing leads to another worker.
    #[error("no transport is left: {0}")]
    NoTransport(String),
}

/// The modules of one context, and an account of all that was left out.
#[derive(Debug, Default)]
pub struct Modules {
    reports: Vec<ModuleReport>,
    resources: Vec<Resource>,
    device_memory: Vec<Arc<DeviceMemory>>,
    skipped: Vec<Skipped>,
    plugins: Vec<Plugin>,
    /// The last copy of each module that was opened, with its settings.
    opened: Vec<(Plugin, Vec<String>)>,
    warnings: Vec<String>,
    /// Each transport that a plugin has, after its module, whether or not it started.
    pub(crate) offered: Vec<(String, String)>,
    /// The directories that were searched, if no module at all was found.
    pub(crate) searched_in_vain: Option<String>,
    /// For each plugin that lacks a library, its reason and a warning.
    incomplete: Vec<(String, String)>,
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
        start_log(config);
        let found = search::find(config, builtins);
        let searched = found.directories.iter().map(|dir| dir.to_string_lossy());
        let searched = Vec::from_iter(searched).join(", ");
        let is_bare = found.modules.iter().all(|module| module.1.is_empty());
        let mut modules = Self {
            warnings: found.warnings,
            searched_in_vain: is_bare.then(|| searched.clone()),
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
                let reason = format!("not installed: no libpolyrail_{name}.so in {searched}");
                modules.report(name, None, Err(Refusal::unavailable(reason)));
            } else {
                modules.load_first_usable(name, candidates, config, &mut seen)?;
            }
        }
        seen.transports
            .extend(modules.offered.iter().map(|it| it.1.clone()));
        if config.bool("warn.unavailable") {
            modules.warnings.extend(seen.warnings(config));
        }
        modules.warn_of_absent(config);
        Ok(modules)
    }

    fn warn_of_absent(&mut self, config: &Config) {
        let origin = config.entry("transports").map(|it| it.origin.to_string());
        let origin = origin.unwrap_or_default();
        let mut absent = self.named_and_absent(config);
        absent.retain(|_| config.bool("warn.unavailable"));
        // A start that fails for want of any transport says the same in its error.
        if self.check_any_transport(config).is_ok() {
            let line = |(names, cause): &(_, _)| {
                format!(
                    "{origin} asks for {names}, which cannot start: {cause}; mend that, or take it off the list"
                )
            };
            self.warnings.extend(absent.iter().map(line));
        }
        for (reason, warning) in std::mem::take(&mut self.incomplete) {
            if !absent.iter().any(|(_, cause)| cause.ends_with(&reason)) {
                self.warnings.push(warning);
            }
        }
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
                    let is_final = refusal.detail == Detail::Excluded;
                    self.report(name, Some(candidate), Err(refusal));
                    if is_final { break } else { continue }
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
        &mut self,
        name: &str,
        candidate: &Candidate,
        config: &mut Config,
        seen: &mut Seen,
    ) -> Result<Result<(Plugin, Started), Refusal>, ConfigError> {
        let plugin = match self.open(name, candidate, config) {
            Ok(plugin) => plugin,
            Err(refusal) => {
                // Its devices cannot be known, and a transport most likely has its name.
                seen.transports.push(name.to_owned());
                seen.partial = true;
                return Ok(Err(refusal));
            }
        };
        self.note_transports(name, &plugin.transports);
        let values = match plugin_settings(config, &plugin) {
            Err(error @ ConfigError::Declaration { .. }) => {
                return Ok(Err(Refusal::rejected(error)));
            }
            values => values?,
        };
        let started = Started::new(&plugin, &values, config, &self.resources, seen);
        self.opened.retain(|(earlier, _)| earlier.name != name);
        self.opened.push((plugin.clone(), values));
        Ok(started.map(|started| (plugin, started)))
    }

    fn open(
        &mut self,
        name: &str,
        candidate: &Candidate,
        config: &Config,
    ) -> Result<Plugin, Refusal> {
        let file = match candidate {
            Candidate::BuiltIn(entry) => return dylib::describe(name, *entry),
            Candidate::Installed(path) => dylib::Checked::new(path)?,
            Candidate::Added(path) => match config.policy().forbids_location(path) {
                Some(origin) => {
                    let reason = format!("it is outside policy.plugin_dirs, from {origin}");
                    return Err(Refusal::disabled(reason));
                }
                None => dylib::Checked::new(path)?,
            },
        };
        let listed = file.transports.as_deref().unwrap_or_default();
        self.note_transports(name, listed);
        let filter = Filter::transports(config);
        let objections =
            Option::<Vec<_>>::from_iter(listed.iter().map(|it| filter.objection(&[it])));
        let Some(reason) = objections.and_then(|mut all| all.pop()) else {
            return file.load();
        };
        self.skipped.extend(listed.iter().map(|transport| Skipped {
            transport: transport.clone(),
            device: String::new(),
            reason: reason.clone(),
        }));
        Err(Refusal::excluded(reason))
    }

    fn note_transports(&mut self, module: &str, transports: &[String]) {
        let named = |it: &String| (module.to_owned(), it.to_lowercase());
        self.offered.extend(transports.iter().map(named));
    }

    fn report(
        &mut self,
        name: &str,
        candidate: Option<&Candidate>,
        outcome: Result<String, Refusal>,
    ) {
        let (state, reason, detail) = match outcome {
            Ok(summary) => (State::Loaded, summary, Detail::None),
            Err(refusal) => (refusal.state, refusal.reason, refusal.detail),
        };
        let path = candidate.and_then(Candidate::path);
        polyrail_log::debug!("the module {name} is {state}: {reason}");
        let what = path.map_or(name.into(), |path| path.to_string_lossy());
        if state == State::Rejected {
            self.warnings
                .push(format!("the plugin {what} is rejected: {reason}"));
        } else if detail == Detail::LacksLibrary {
            let warning = format!(
                "the plugin {what} is not used: {reason}; modules = \"^{name}\" leaves it out"
            );
            self.incomplete.push((reason.clone(), warning));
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
            let problem = match self.outcome(name) {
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

    /// Each plugin that was opened, whether or not it started, with the values of its settings.
    pub fn opened(&self) -> &[(Plugin, Vec<String>)] {
        &self.opened
    }

    /// The plugins whose state is [`State::Loaded`].
    pub fn plugins(&self) -> &[Plugin] {
        &self.plugins
    }

    /// Plugins that are rejected or lack a library, transports that were named in vain, unreadable
    /// directories and names that match nothing. Misspelt keys are in [`Config::warnings`].
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

/// Applies the settings `log` and `log_file`.
pub fn start_log(config: &Config) {
    polyrail_log::show(config.text("log"));
    polyrail_log::use_file(config.text("log_file"));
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
