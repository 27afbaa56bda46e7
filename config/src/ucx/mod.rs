//! UCX's variables and `ucx.conf`, translated so that a site keeps its settings.

pub(crate) mod conf;
mod counterparts;
mod lists;
mod machine;
pub(crate) mod names;
pub(crate) mod printed;
mod scan;

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::assignment::{Assignment, Origin};
use counterparts::COUNTERPARTS;
pub(crate) use lists::IMPLIED;

/// How the keys of UCX settings without a counterpart begin.
pub(crate) const NO_COUNTERPART: &str = "UCX_";

/// `polyrail run` sets this after `UCX_`. Polyrail passes over it, and UCX warns that it is unused,
/// which tells the user that a process has ended up on UCX.
pub const TELLTALE: &str = "IS_IN_USE_HERE_INSTEAD_OF_POLYRAIL";

/// An empty list of devices or transports. An empty value would mean that the setting is not given.
pub(crate) const EMPTY_LIST: &str = ",";

/// Each UCX setting that has an effect, without `UCX_`, and a key that it sets. Of the names that
/// UCX also has for each transport, only the most general is given.
pub fn ucx_counterparts() -> impl Iterator<Item = (String, &'static str)> {
    COUNTERPARTS.iter().map(|row| {
        let general = row.prefixes.iter().min_by_key(|prefix| prefix.len());
        ([general.unwrap_or(&""), row.name].concat(), row.key)
    })
}

/// The value in force of each UCX setting that was given, by its name without `UCX_`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Values(BTreeMap<String, (String, Origin)>);

/// One value that is being translated.
struct Given<'a> {
    text: &'a str,
    /// The text in lower case.
    word: String,
    all: &'a Values,
    /// What was passed over in it.
    faults: &'a RefCell<Vec<String>>,
}

impl Given<'_> {
    fn other(&self, name: &str) -> Option<String> {
        Some(self.all.0.get(name)?.0.to_lowercase())
    }
}

impl Values {
    /// Replaces what an earlier source said of `name`, and gives the name in its usual form.
    pub fn set(&mut self, name: &str, value: &str, origin: Origin) -> String {
        let name = name.trim().to_uppercase();
        let value = value.trim();
        let quoted = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
        match ['"', '\''].into_iter().find_map(quoted).unwrap_or(value) {
            "" => self.0.remove(&name),
            value => self.0.insert(name.clone(), (value.to_owned(), origin)),
        };
        name
    }

    /// Each name with its value and origin.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &(String, Origin))> {
        self.0.iter()
    }

    /// What the values mean to Polyrail, with the winner for each key last, and a warning for each
    /// part of a value that is passed over.
    pub fn translate(&self) -> (Vec<Assignment>, Vec<String>) {
        let (mut assignments, mut warnings) = (Vec::<Assignment>::new(), Vec::new());
        for row in COUNTERPARTS.iter().filter(|_| !self.0.is_empty()) {
            for name in row.prefixes.iter().map(|it| [it, row.name].concat()) {
                let Some((text, origin)) = self.0.get(&name) else {
                    continue;
                };
                let faults = &RefCell::default();
                let value = (row.translate)(&Given {
                    text,
                    word: text.to_lowercase(),
                    all: self,
                    faults,
                });
                warnings.extend(faults.take().iter().map(|it| format!("{origin}: {it}")));
                assignments.extend(value.map(|value| Assignment {
                    ucx: Some(name),
                    ..Assignment::new(row.key, &value, origin.clone())
                }));
            }
        }
        for (name, (text, origin)) in &self.0 {
            let has_effect = assignments.iter().any(|it| it.ucx.as_ref() == Some(name));
            if !has_effect && name != "CONFIG_DIR" && name != TELLTALE {
                assignments.push(Assignment {
                    ucx: Some(name.clone()),
                    ..Assignment::new(&format!("{NO_COUNTERPART}{name}"), text, origin.clone())
                });
            }
        }
        warnings.dedup();
        (assignments, warnings)
    }
}

/// Whether UCX has a setting of this name.
pub(crate) fn is_real(name: &str) -> bool {
    names::ucx_setting(name).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_with_a_counterpart_is_one_of_ucx() {
        for row in COUNTERPARTS {
            for name in row.prefixes.iter().map(|it| [it, row.name].concat()) {
                assert!(is_real(&name), "{name}");
            }
        }
    }
}
