//! The settings in force.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::allow::AllowList;
use crate::assignment::{Assignment, Origin, flat_name};
use crate::declared::{HEIR, HOST_SETTINGS, KNOWN_MODULES};
use crate::error::ConfigError;
use crate::policy::Policy;
use crate::setting::Setting;
use crate::sources::{Assignments, Said, Sources};
use crate::ucx;
use crate::undeclared::Verdict;
use crate::value::{self, Value};

/// A declared setting with its value.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The declaration, under its full key.
    pub setting: Setting,
    /// The module that declared it, or `None` for the host.
    pub module: Option<String>,
    /// The value in force.
    pub value: Value,
    /// The value if nobody sets one.
    pub default: Value,
    /// Where the value in force came from.
    pub origin: Origin,
    /// The UCX setting that the value was translated from.
    pub(crate) ucx: Option<String>,
}

impl Entry {
    fn assign(&mut self, assignment: &Assignment) -> Result<(), ConfigError> {
        self.value = assignment.parse(&self.setting.name, &self.setting.kind)?;
        self.origin = assignment.origin.clone();
        self.ucx = assignment.ucx.clone();
        Ok(())
    }
}

/// Every setting's value and origin, and the site's policy.
///
/// Values are checked when they are set, so the typed getters return no error. They panic only on
/// a key that was not declared with that kind, which is a fault in the calling code.
#[derive(Clone, Debug)]
pub struct Config {
    /// By flat name.
    pub(crate) entries: BTreeMap<String, Entry>,
    /// Held for a module that may yet declare them.
    pub(crate) undeclared: Assignments,
    /// Each module heard of, and whether it has declared its settings.
    pub(crate) modules: BTreeMap<String, bool>,
    /// What was wrong with the sources, short of an error.
    pub(crate) faults: Vec<String>,
    passed_over: Vec<PathBuf>,
    pub(crate) ucx: ucx::Values,
    policy: Policy,
}

macro_rules! getter {
    ($(#[$doc:meta])* $name:ident -> $result:ty, $pattern:pat => $value:expr) => {
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, key: &str) -> $result {
            match self.entry(key).map(|entry| &entry.value) {
                Some($pattern) => $value,
                _ => panic!("no {} setting {key} is declared", stringify!($name)),
            }
        }
    };
}

impl Config {
    /// Reads the site's files, the user's files and the environment.
    pub fn load() -> Result<Self, ConfigError> {
        Self::load_from(&Sources::system())
    }

    /// Reads the given files and variables.
    pub fn load_from(sources: &Sources) -> Result<Self, ConfigError> {
        Self::new(sources.read()?)
    }

    /// Every setting at its default. Reads nothing, not even the site's policy.
    pub fn defaults() -> Self {
        Self::new(Said::default()).expect("the host's defaults are valid")
    }

    fn new(said: Said) -> Result<Self, ConfigError> {
        let modules = KNOWN_MODULES
            .iter()
            .map(|(name, _)| (name.to_string(), false));
        let mut config = Self {
            entries: BTreeMap::new(),
            undeclared: said.assignments,
            modules: modules.collect(),
            faults: said.warnings,
            passed_over: said.passed_over,
            ucx: said.ucx,
            policy: said.policy,
        };
        config.add(None, HOST_SETTINGS.iter().cloned())?;
        Ok(config)
    }

    /// Sets `key` over every file and variable. A module's key is checked when that module loads.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), ConfigError> {
        self.assign(Assignment::new(key, value, Origin::Program))
    }

    /// Sets a UCX setting, named with or without `UCX_`, as `ucp_config_modify` does. One without
    /// a counterpart is accepted and listed by [`unused`](Self::unused); one that UCX lacks is refused.
    #[doc(hidden)]
    pub fn set_ucx(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        let name = name.trim().to_uppercase();
        let name = name.strip_prefix("UCX_").unwrap_or(&name);
        let Some(setting) = ucx::names::ucx_setting(name) else {
            return Err(ConfigError::Unknown(ucx::names::correction(name)));
        };
        setting.check(value).map_err(ConfigError::Unknown)?;
        let value = match (setting.kind, value.trim()) {
            ("allow-list", "") => ucx::EMPTY_LIST,
            _ => value,
        };
        let mut next = self.clone();
        let name = Some(next.ucx.set(name, value, Origin::Program));
        // The new value replaces the old one whole, with any feature that the old one turned off.
        for earlier in next.undeclared.values_mut() {
            earlier.retain(|earlier| earlier.ucx != name);
        }
        let (assignments, warnings) = next.ucx.translate();
        next.faults.extend(warnings);
        for assignment in assignments.into_iter().filter(|it| it.ucx == name) {
            next.assign(assignment)?;
        }
        *self = next;
        Ok(())
    }

    fn assign(&mut self, assignment: Assignment) -> Result<(), ConfigError> {
        let name = assignment.name();
        if let Some(entry) = self.entries.get_mut(&name) {
            return entry.assign(&assignment);
        }
        if let Verdict::Mistake(cause) = self.judge(&assignment)
            && !self.may_name_another_module(&assignment.key)
        {
            return Err(ConfigError::Unknown(cause));
        }
        let earlier = self.undeclared.entry(name).or_default();
        earlier.retain(|earlier| earlier.origin != Origin::Program);
        earlier.push(assignment);
        Ok(())
    }

    /// Records that `module` exists, so that its keys are not taken for slips while it stays closed.
    #[doc(hidden)]
    pub fn note_module(&mut self, module: &str) {
        self.modules.entry(module.to_owned()).or_insert(false);
    }

    /// Declares a module's settings as `<module>.<name>` and checks the values given for them. It
    /// replaces what the module declared before, and changes nothing if it fails.
    #[doc(hidden)]
    pub fn declare(&mut self, module: &str, settings: &[Setting]) -> Result<(), ConfigError> {
        let mut next = self.clone();
        next.retract(module);
        let in_full = |setting: &Setting| Setting {
            name: format!("{module}.{}", setting.name).into(),
            ..setting.clone()
        };
        next.add(Some(module), settings.iter().map(in_full))?;
        next.modules.insert(module.to_owned(), true);
        *self = next;
        Ok(())
    }

    /// Forgets a module's declarations but keeps the values given for them.
    fn retract(&mut self, module: &str) {
        self.entries.retain(|name, entry| {
            let keep = entry.module.as_deref() != Some(module);
            if !keep && entry.origin != Origin::Default {
                let value = entry.value.to_string();
                let given = Assignment::new(&entry.setting.name, &value, entry.origin.clone());
                self.undeclared.insert(name.clone(), vec![given]);
            }
            keep
        });
    }

    fn add(
        &mut self,
        module: Option<&str>,
        settings: impl Iterator<Item = Setting>,
    ) -> Result<(), ConfigError> {
        for setting in settings {
            let name = flat_name(&setting.name);
            let refuse = |cause: String| ConfigError::Declaration {
                key: setting.name.to_string(),
                cause,
            };
            if name.ends_with('_') || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err(refuse(
                    "whose name cannot be part of a variable's".to_owned(),
                ));
            }
            if let Some(other) = self.entries.get(&name) {
                return Err(refuse(format!("which clashes with {}", other.setting.name)));
            }
            let default = Assignment::new(&setting.name, &setting.default, Origin::Default);
            let value = value::read(&default, &setting.kind).map_err(|cause| {
                refuse(format!(
                    "whose default {:?} is invalid: {cause}",
                    setting.default
                ))
            })?;
            let mut entry = Entry {
                setting,
                module: module.map(str::to_owned),
                value: value.clone(),
                default: value,
                origin: Origin::Default,
                ucx: None,
            };
            self.inherit(&mut entry)?;
            for assignment in self.undeclared.remove(&name).unwrap_or_default() {
                entry.assign(&assignment)?;
            }
            self.entries.insert(name, entry);
        }
        Ok(())
    }

    /// Gives an heir's setting the value of its namesake, whether or not that module is loaded.
    fn inherit(&self, entry: &mut Entry) -> Result<(), ConfigError> {
        let own = entry.setting.name.split_once('.');
        let Some((_, name)) = own.filter(|(module, _)| *module == HEIR.0) else {
            return Ok(());
        };
        let namesake = flat_name(&format!("{}.{name}", HEIR.1));
        if let Some(set) = (self.entries.get(&namesake)).filter(|it| it.origin != Origin::Default) {
            (entry.value, entry.origin) = (set.value.clone(), set.origin.clone());
        }
        let mut waiting = self.undeclared.get(&namesake).into_iter().flatten();
        waiting.try_for_each(|assignment| entry.assign(assignment))
    }

    /// The setting or policy that requires encryption, with its origin, if one does.
    pub fn encryption_required(&self) -> Option<String> {
        let own = self.entry("encryption");
        let own = own.filter(|_| self.text("encryption") == "required");
        let (key, origin) = match &self.policy.encryption {
            Some(origin) => ("policy.encryption", origin),
            None => ("encryption", &own?.origin),
        };
        Some(format!("{key} = \"required\", from {origin}"))
    }

    /// The setting `key`, if it is declared.
    pub fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries.get(&flat_name(key))
    }

    /// Every declared setting: the host's by key, then each module's.
    pub fn entries(&self) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.entries.values().collect();
        entries.sort_by_key(|entry| &entry.module);
        entries
    }

    /// The site's ceilings.
    #[doc(hidden)]
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The files in the site's `conf.d` that are not read.
    #[doc(hidden)]
    pub fn passed_over(&self) -> &[PathBuf] {
        &self.passed_over
    }

    /// The transports that `transports` asks for by name, and so are expected to start.
    #[doc(hidden)]
    pub fn named_transports(&self) -> Vec<&str> {
        let from_ucx = self
            .entry("transports")
            .is_some_and(|entry| entry.ucx.is_some());
        let names = self.list("transports").wanted();
        names
            .filter(|name| *name != "self" && !(from_ucx && *name == ucx::IMPLIED))
            .collect()
    }

    getter! {
        /// A boolean setting.
        bool -> bool, Value::Bool(value) => *value
    }
    getter! {
        /// An integer or a count.
        integer -> u64, Value::Integer(value) => *value
    }
    getter! {
        /// A size in bytes: `None` for `auto`, and `u64::MAX` for `inf`.
        size -> Option<u64>, Value::Size(value) => *value
    }
    getter! {
        /// A duration.
        duration -> Duration, Value::Duration(value) => *value
    }
    getter! {
        /// A text, or a choice as it was declared.
        text -> &str, Value::Text(value) => value
    }
    getter! {
        /// A list of paths.
        paths -> &[PathBuf], Value::Paths(value) => value
    }
    getter! {
        /// A list of plain names.
        names -> &[String], Value::Names(value) => value
    }
    getter! {
        /// An allow list. The site's [`policy`](Self::policy) applies on top of it.
        list -> &AllowList, Value::List(value) => value
    }
}
