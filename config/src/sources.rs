//! Where settings are read from, and in which order.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{env, fs};

use figment::Figment;
use figment::providers::Serialized;

use crate::assignment::{Assignment, Origin};
use crate::error::ConfigError;
use crate::policy::Policy;
use crate::{file, ucx};

/// Everything said about each key, by its flat name; the last assignment wins.
pub(crate) type Assignments = BTreeMap<String, Vec<Assignment>>;

/// The files and variables that a [`Config`](crate::Config) is read from.
#[derive(Clone, Debug)]
pub struct Sources {
    site_dir: PathBuf,
    variables: BTreeMap<String, String>,
    ucx_prefix: Option<String>,
}

impl Sources {
    /// `/etc/polyrail` and this process's environment.
    pub fn system() -> Self {
        let variables = env::vars_os().map(|(name, value)| {
            (
                name.to_string_lossy().into_owned(),
                value.to_string_lossy().into_owned(),
            )
        });
        Self::new("/etc/polyrail", variables)
    }

    /// The site files in `site_dir`, and `variables` in place of the environment.
    pub fn new(
        site_dir: impl Into<PathBuf>,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        // `NAME= program` is how a shell user unsets a variable for one command.
        let variables = variables
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .filter(|(_, value): &(String, String)| !value.trim().is_empty());
        Self {
            site_dir: site_dir.into(),
            variables: variables.collect(),
            ucx_prefix: None,
        }
    }

    /// Also reads `<prefix>_UCX_*`, over `UCX_*`, as `ucp_config_read` does with its prefix.
    #[must_use]
    #[doc(hidden)]
    pub fn with_ucx_prefix(mut self, prefix: &str) -> Self {
        self.ucx_prefix = Some(prefix.to_owned());
        self
    }

    pub(crate) fn read(&self) -> Result<(Assignments, Policy), ConfigError> {
        let mut policy = Policy::default();
        let mut layers = Vec::new();
        for path in self.site_files()? {
            let (ceilings, settings): (Vec<_>, _) =
                file::read(&path)?.into_iter().partition(Policy::covers);
            ceilings
                .iter()
                .try_for_each(|ceiling| policy.add(ceiling))?;
            layers.push(settings);
        }
        for path in self.user_files() {
            layers.push(file::read(&path)?);
        }
        layers.push(self.variables("UCX_", ucx::translate));
        if let Some(prefix) = &self.ucx_prefix {
            layers.push(self.variables(&format!("{prefix}_UCX_"), ucx::translate));
        }
        let mut own = self.variables("POLYRAIL_", Assignment::new);
        own.retain(|assignment| assignment.key != "CONFIG");
        layers.push(own);
        Ok((merge(layers), policy))
    }

    /// Only plain absence is forgiven: any other fault might hide a policy.
    fn site_files(&self) -> Result<Vec<PathBuf>, ConfigError> {
        let present = |path: &Path| {
            !fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let mut files = Vec::new();
        let dir = self.site_dir.join("conf.d");
        if present(&dir) {
            files = fs::read_dir(&dir)
                .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
                .map_err(|cause| ConfigError::Unreadable { path: dir, cause })?;
            files.retain(|path| is_drop_in(path));
            files.sort();
        }
        let main = self.site_dir.join("polyrail.toml");
        if present(&main) {
            files.insert(0, main);
        }
        Ok(files)
    }

    fn user_files(&self) -> impl Iterator<Item = PathBuf> {
        let path = |name: &str| self.variables.get(name).map(PathBuf::from);
        let personal = path("XDG_CONFIG_HOME")
            .filter(|dir| dir.is_absolute())
            .or_else(|| Some(path("HOME")?.join(".config")))
            .map(|dir| dir.join("polyrail/polyrail.toml"))
            .filter(|file| file.exists());
        personal.into_iter().chain(path("POLYRAIL_CONFIG"))
    }

    fn variables(
        &self,
        prefix: &str,
        assign: fn(&str, &str, Origin) -> Assignment,
    ) -> Vec<Assignment> {
        let read = |(name, value): (&String, &String)| {
            let (start, key) = name.split_at_checked(prefix.len())?;
            let origin = || Origin::Variable(name.clone());
            start
                .eq_ignore_ascii_case(prefix)
                .then(|| assign(key, value, origin()))
        };
        self.variables.iter().filter_map(read).collect()
    }
}

/// Hidden files are editors' locks and swap files.
fn is_drop_in(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.to_lowercase().ends_with(".toml") && !name.starts_with('.')
}

fn merge(layers: Vec<Vec<Assignment>>) -> Assignments {
    let stack = |figment: Figment, layer: Vec<Assignment>| {
        let mut by_name = Assignments::new();
        for assignment in layer {
            by_name
                .entry(assignment.name())
                .or_default()
                .push(assignment);
        }
        figment.admerge(Serialized::defaults(by_name))
    };
    let figment = layers.into_iter().fold(Figment::new(), stack);
    figment
        .extract()
        .expect("every layer has the type that is extracted")
}
