//! Telling a misspelt key from one that waits for a module that is not here.

use std::collections::HashSet;

use crate::assignment::{Assignment, Origin, flat_name};
use crate::config::Config;
use crate::declared::HEIR;
use crate::policy::Policy;
use crate::suggest::{is_slip, nearest};
use crate::ucx;

/// Something that was set and is no mistake, but has no effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unused {
    /// The key or variable, as written.
    pub name: String,
    /// The value, as written.
    pub value: String,
    /// Where it was set.
    pub origin: Origin,
    /// Why it has no effect.
    pub reason: String,
}

pub(crate) enum Verdict {
    Mistake(String),
    NoEffect(String),
}

impl Config {
    /// One line for each misspelt key or variable, and each part of a `ucx.conf` that is passed
    /// over. Ask after the modules have loaded, since only then are their keys known.
    pub fn warnings(&self) -> Vec<String> {
        let warning = |assignment: &Assignment| match self.judge(assignment) {
            Verdict::Mistake(cause) => Some(format!("{}: {cause}", assignment.origin)),
            Verdict::NoEffect(_) => None,
        };
        let unknown = self.undeclared.values().flatten();
        let unknown = unknown.filter(|_| self.bool("warn.unknown"));
        let mut warnings = self.faults.clone();
        warnings.extend(unknown.filter_map(warning));
        // One `ucx.conf` can be found in several ways.
        let mut seen = HashSet::new();
        warnings.retain(|warning| seen.insert(warning.clone()));
        warnings
    }

    /// Those of the [`warnings`](Self::warnings) that are known before any module has loaded.
    #[doc(hidden)]
    pub fn faults(&self) -> &[String] {
        &self.faults
    }

    /// UCX settings without a counterpart, and the keys of modules that are not loaded.
    pub fn unused(&self) -> Vec<Unused> {
        let unused = |assignment: &Assignment| match self.judge(assignment) {
            Verdict::Mistake(_) => None,
            Verdict::NoEffect(reason) => Some(Unused {
                name: match (&assignment.origin, &assignment.ucx) {
                    (Origin::Variable(name), _) => name.clone(),
                    (_, Some(theirs)) => format!("UCX_{theirs}"),
                    _ => assignment.key.clone(),
                },
                value: assignment.value.joined(),
                origin: assignment.origin.clone(),
                reason,
            }),
        };
        // A UCX setting may have several counterparts, of which one is enough.
        let has_effect = |assignment: &Assignment| {
            let mut entries = self.entries.values();
            let heirs_key = assignment.name().replacen(HEIR.1, HEIR.0, 1);
            let heir = self.entries.get(&heirs_key);
            heir.is_some_and(|entry| entry.origin == assignment.origin)
                || (assignment.ucx.is_some() && entries.any(|entry| entry.ucx == assignment.ucx))
        };
        let mut seen = HashSet::new();
        let is_new =
            |it: &&Assignment| it.ucx.as_ref().is_none_or(|name| seen.insert(name.clone()));
        let assignments = self.undeclared.values().flatten();
        let assignments = assignments.filter(|it| !has_effect(it)).filter(is_new);
        assignments.filter_map(unused).collect()
    }

    pub(crate) fn judge(&self, assignment: &Assignment) -> Verdict {
        let name = assignment.name();
        match &assignment.ucx {
            Some(theirs) if !ucx::is_real(theirs) => {
                return Verdict::Mistake(ucx::names::correction(theirs));
            }
            Some(_) if assignment.key.starts_with(ucx::NO_COUNTERPART) => {
                return Verdict::NoEffect("Polyrail has no counterpart".to_owned());
            }
            _ => {}
        }
        if Policy::covers(assignment) {
            return Verdict::Mistake("a policy counts only in the site's files".to_owned());
        }
        let owners = self.modules.iter().filter(|(module, _)| {
            name.strip_prefix(&flat_name(module))
                .is_some_and(|rest| rest.starts_with('_'))
        });
        let module = match owners.max_by_key(|(module, _)| module.len()) {
            Some((module, false)) => Some(module.as_str()),
            Some((_, true)) => None,
            None => self.foreign_module(assignment, &name),
        };
        match module {
            Some(module) => Verdict::NoEffect(format!("no module {module} is loaded")),
            None => Verdict::Mistake(self.correction(assignment, &name)),
        }
    }

    /// The module of a key that resembles nothing known, and so may be another machine's.
    fn foreign_module<'a>(&self, assignment: &Assignment, name: &'a str) -> Option<&'a str> {
        let (table, _) = name.split_once('_')?;
        let in_table =
            assignment.key.contains('.') || matches!(assignment.origin, Origin::Variable(_));
        let mut known = self.entries.keys().chain(self.modules.keys());
        let resembles = known.any(|valid| {
            is_slip(name, valid) || is_slip(table, valid.split('_').next().unwrap_or_default())
        });
        (in_table && !resembles && table != "config").then_some(table)
    }

    /// Whether a key's table is near a module's name, and so may be a slip or a module not yet found.
    pub(super) fn may_name_another_module(&self, key: &str) -> bool {
        key.split_once('.').is_some_and(|(table, _)| {
            !self.modules.contains_key(table)
                && self.modules.keys().any(|module| is_slip(table, module))
        })
    }

    fn correction(&self, assignment: &Assignment, name: &str) -> String {
        let is_variable = matches!(assignment.origin, Origin::Variable(_));
        let mut valid: Vec<_> = self.entries.keys().cloned().collect();
        if is_variable {
            valid.push("config".to_owned());
        }
        // The keys of a module that is not loaded are unknown, but its name can be corrected.
        if let Some((table, rest)) = name.split_once('_') {
            let absent = self
                .modules
                .iter()
                .filter(|(module, declared)| !**declared && is_slip(table, module));
            valid.extend(absent.map(|(module, _)| format!("{module}.{rest}")));
        }
        let near = nearest(name, valid.iter().map(String::as_str)).unwrap_or_default();
        if is_variable {
            let variable = flat_name(near).to_uppercase();
            return format!("no such variable; did you mean POLYRAIL_{variable}?");
        }
        // In TOML a top-level key written below a table's heading falls into that table.
        let stray = assignment
            .key
            .split_once('.')
            .and_then(|(_, key)| self.entry(key));
        match stray.filter(|_| matches!(assignment.origin, Origin::File { .. })) {
            Some(entry) => format!(
                "{} is not a setting; did you mean {}, which goes above the first [table]?",
                assignment.key, entry.setting.name
            ),
            None => {
                let near = self
                    .entries
                    .get(near)
                    .map_or(near, |entry| &entry.setting.name);
                format!("{} is not a setting; did you mean {near}?", assignment.key)
            }
        }
    }
}
