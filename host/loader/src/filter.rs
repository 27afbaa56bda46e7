//! The allow lists and the site's policy, each with a reason for what it leaves out.

use polyrail_config::{AllowList, Config, KNOWN_MODULES, Origin, nearest};

/// One list in force.
struct Rule<'a> {
    key: String,
    list: &'a AllowList,
    origin: &'a Origin,
}

/// The lists that a module, transport or device must all pass: the site's ceilings, then the setting.
pub struct Filter<'a>(Vec<Rule<'a>>);

impl<'a> Filter<'a> {
    /// The lists for modules.
    pub fn modules(config: &'a Config) -> Self {
        Self::new(config, "modules", config.policy().modules())
    }

    /// The lists for transports.
    pub fn transports(config: &'a Config) -> Self {
        Self::new(config, "transports", &[])
    }

    /// The lists for devices.
    pub fn devices(config: &'a Config) -> Self {
        Self::new(config, "devices", config.policy().devices())
    }

    /// The list of one setting that no policy covers.
    pub(crate) fn setting(config: &'a Config, key: &str) -> Self {
        Self::new(config, key, &[])
    }

    /// Adds the lists of `other`.
    pub(crate) fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// Keeps only the site's policy.
    pub fn ceilings(mut self) -> Self {
        self.0.retain(|rule| rule.key.starts_with("policy."));
        self
    }

    fn new(config: &'a Config, key: &str, ceilings: &'a [(AllowList, Origin)]) -> Self {
        let ceilings = ceilings.iter().map(|(list, origin)| Rule {
            key: format!("policy.{key}"),
            list,
            origin,
        });
        let setting = config.entry(key).map(|entry| Rule {
            key: key.to_owned(),
            list: config.list(key),
            origin: &entry.origin,
        });
        Self(ceilings.chain(setting).collect())
    }

    /// Keeps only the `^` lists, which leave out no more than they name.
    pub fn exclusions(mut self) -> Self {
        self.0.retain(|rule| rule.list.excludes());
        self
    }

    /// Why a thing that goes by these names is left out, if it is.
    pub fn objection(&self, names: &[&str]) -> Option<String> {
        let Rule { key, list, origin } = self.0.iter().find(|rule| !rule.list.allows_any(names))?;
        Some(format!("left out by {key} = \"{list}\", from {origin}"))
    }

    /// One line for each item, precautions included, that matches none of the `valid` names.
    pub fn idle(&self, noun: &str, valid: &[&str]) -> Vec<String> {
        self.report(|list| list.idle(noun, valid))
    }

    fn report(&self, faults: impl Fn(&AllowList) -> Vec<String>) -> Vec<String> {
        let report = |Rule { key, list, origin }: &Rule<'_>| -> Vec<_> {
            faults(list)
                .iter()
                .map(|fault| format!("{origin}: in {key}, {fault}"))
                .collect()
        };
        self.0.iter().flat_map(report).collect()
    }
}

/// A port such as `mlx5_0:1` also goes by its device's name.
pub fn device_names(name: &str) -> [&str; 2] {
    [
        name,
        name.rsplit_once(':').map_or(name, |(device, _)| device),
    ]
}

/// Every name met while loading, against which the lists are checked for slips.
#[derive(Default)]
pub struct Seen {
    pub modules: Vec<String>,
    pub transports: Vec<String>,
    pub devices: Vec<String>,
    /// Whether an installed module or a transport was left out, and its devices never listed.
    pub partial: bool,
}

impl Seen {
    pub fn warnings(&self, config: &Config) -> Vec<String> {
        let modules: Vec<_> = self.modules.iter().map(String::as_str).collect();
        let known = KNOWN_MODULES
            .iter()
            .flat_map(|(_, transports)| transports.iter().copied());
        let transports = self
            .transports
            .iter()
            .map(String::as_str)
            .chain(known)
            .chain(["self"]);
        let transports: Vec<_> = transports.collect();
        let devices: Vec<_> = self
            .devices
            .iter()
            .flat_map(|name| device_names(name))
            .collect();
        let all_devices = Filter::devices(config).and(Filter::setting(config, "local_devices"));
        [
            Filter::modules(config).report(|list| list.unmatched("module", &modules)),
            Filter::transports(config).report(|list| list.unmatched("transport", &transports)),
            all_devices.report(|list| match self.partial {
                true => list.misspelt("device", &devices),
                false => list.unmatched("device", &devices),
            }),
        ]
        .concat()
    }
}

/// Why a required module that has no report is missing.
pub fn no_such_module<'a>(name: &str, modules: impl Iterator<Item = &'a str>) -> String {
    let near = nearest(name, modules).unwrap_or_default();
    format!("not installed; did you mean {near:?}?")
}
