//! The settings in force.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::allow::AllowList;
use crate::assignment::{Assignment, Origin, flat_name};
use crate::declared::{HOST_SETTINGS, KNOWN_MODULES};
use crate::error::ConfigError;
use crate::policy::Policy;
use crate::setting::Setting;
use crate::sources::{Assignments, Sources};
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
}

impl Entry {
    fn assign(&mut self, assignment: &Assignment) -> Result<(), ConfigError> {
        self.value = assignment.parse(&self.setting.name, &self.setting.kind)?;
        self.origin = assignment.origin.clone();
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
        let (assignments, policy) = sources.read()?;
        Self::new(assignments, policy)
    }

    /// Every setting at its default. Reads nothing, not even the site's policy.
    pub fn defaults() -> Self {
        Self::new(Assignments::new(), Policy::default()).expect("the host's defaults are valid")
    }

    fn new(undeclared: Assignments, policy: Policy) -> Result<Self, ConfigError> {
        let modules = KNOWN_MODULES
            .iter()
            .map(|(name, _)| (name.to_string(), false));
        let mut config = Self {
            entries: BTreeMap::new(),
            undeclared,
            modules: modules.collect(),
            policy,
        };
        config.add(None, HOST_SETTINGS.iter().cloned())?;
        Ok(config)
    }

    /// Sets `key` over every file and variable. A module's key is checked when that module loads.
    pub fn set(&mut self, key: &str, value: &str) -> Result<(), ConfigError> {
        self.assign(Assignment::new(key, value, Origin::Program))
    }

    /// Sets a UCX setting, named with or without `UCX_`, as `ucp_config_modify` does. One without
    /// a counterpart is accepted and listed by [`unused`](Self::unused).
    #[doc(hidden)]
    pub fn set_ucx(&mut self, name: &str, value: &str) -> Result<(), ConfigError> {
        let name = name.trim().to_uppercase();
        let name = name.strip_prefix("UCX_").unwrap_or(&name);
        self.assign(ucx::translate(name, value, Origin::Program))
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
            };
            for assignment in self.undeclared.remove(&name).unwrap_or_default() {
                entry.assign(&assignment)?;
            }
            self.entries.insert(name, entry);
        }
        Ok(())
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
