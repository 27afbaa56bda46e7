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
    /// The installations' `ucx.conf` files, and then the program's.
    ucx_installed: Vec<PathBuf>,
    ucx_named: Option<PathBuf>,
}

/// All that the sources say.
#[derive(Default)]
pub(crate) struct Said {
    pub assignments: Assignments,
    pub policy: Policy,
    pub ucx: ucx::Values,
    pub warnings: Vec<String>,
    pub passed_over: Vec<PathBuf>,
}

impl Sources {
    /// `/etc/polyrail`, the installed `ucx.conf` files and this process's environment.
    pub fn system() -> Self {
        let variables = env::vars_os().map(|(name, value)| {
            (
                name.to_string_lossy().into_owned(),
                value.to_string_lossy().into_owned(),
            )
        });
        let sources = Self::new("/etc/polyrail", variables);
        let library_path = sources.variables.get("LD_LIBRARY_PATH");
        let directories = ucx::conf::installed_directories(library_path.map(String::as_str));
        sources.with_ucx_directories(directories)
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
            ucx_installed: Vec::new(),
            ucx_named: None,
        }
    }

    /// Also reads `<prefix>_UCX_*`, over `UCX_*`, as `ucp_config_read` does with its prefix.
    #[must_use]
    #[doc(hidden)]
    pub fn with_ucx_prefix(mut self, prefix: &str) -> Self {
        self.ucx_prefix = Some(prefix.to_owned());
        self
    }

    /// Reads the `ucx.conf` in each of these, before the user's own.
    #[must_use]
    #[doc(hidden)]
    pub fn with_ucx_directories(mut self, directories: impl IntoIterator<Item = PathBuf>) -> Self {
        self.ucx_installed =
            Vec::from_iter(directories.into_iter().map(|dir| dir.join("ucx.conf")));
        self
    }

    /// Also reads this file, over every `ucx.conf`, as `ucp_config_read` may be asked to.
    #[must_use]
    #[doc(hidden)]
    pub fn with_ucx_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.ucx_named = Some(file.into());
        self
    }

    pub(crate) fn read(&self) -> Result<Said, ConfigError> {
        let mut said = Said::default();
        self.read_ucx(&mut said)?;
        let (translated, warnings) = said.ucx.translate();
        said.warnings.extend(warnings);
        let in_file = |assignment: &Assignment| matches!(assignment.origin, Origin::File { .. });
        let (ucx_files, ucx_variables) = translated.into_iter().partition(in_file);

        let mut layers = vec![ucx_files];
        for path in self.site_files(&mut said.passed_over)? {
            let (ceilings, settings): (Vec<_>, _) =
                file::read(&path)?.into_iter().partition(Policy::covers);
            ceilings
                .iter()
                .try_for_each(|ceiling| said.policy.add(ceiling))?;
            layers.push(settings);
        }
        for path in self.user_files() {
            layers.push(file::read(&path)?);
        }
        layers.push(ucx_variables);
        let own = self.variables.iter().filter_map(|(name, value)| {
            let key = after(name, "POLYRAIL_").filter(|key| *key != "CONFIG")?;
            Some(Assignment::new(key, value, Origin::Variable(name.clone())))
        });
        layers.push(own.collect());
        said.assignments = merge(layers);
        Ok(said)
    }

    /// UCX also reads the working directory's file, which a job can come upon by accident.
    fn read_ucx(&self, said: &mut Said) -> Result<(), ConfigError> {
        let personal = ["HOME", "UCX_CONFIG_DIR"].map(|name| self.variables.get(name));
        let personal = (personal.into_iter().flatten()).map(|dir| Path::new(dir).join("ucx.conf"));
        let files = self.ucx_installed.iter().cloned().chain(personal);
        let mut lines = Vec::new();
        for file in files.chain(self.ucx_named.clone()) {
            ucx::conf::read(&file, &mut lines, &mut said.warnings)?;
        }
        if let Some(file) = self.ucx_named.as_ref().filter(|file| !file.exists()) {
            let text = format!(
                "the program asks for the settings in {}, which does not exist",
                file.display()
            );
            said.warnings.push(text);
        }
        let variables = self.variables.iter();
        lines
            .extend(variables.map(|(name, value)| {
                (name.clone(), value.clone(), Origin::Variable(name.clone()))
            }));
        let own_prefix = self.ucx_prefix.as_ref().map(|it| format!("{it}_UCX_"));
        for prefix in ["UCX_"].into_iter().chain(own_prefix.as_deref()) {
            for (name, value, origin) in &lines {
                if let Some(name) = after(name, prefix) {
                    said.ucx.set(name, value, origin.clone());
                }
            }
        }
        Ok(())
    }

    /// Only plain absence is forgiven: any other fault might hide a policy.
    fn site_files(&self, passed_over: &mut Vec<PathBuf>) -> Result<Vec<PathBuf>, ConfigError> {
        let present = |path: &Path| {
            !fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let mut files = Vec::new();
        let dir = self.site_dir.join("conf.d");
        if present(&dir) {
            files = fs::read_dir(&dir)
                .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect())
                .map_err(|cause| ConfigError::Unreadable { path: dir, cause })?;
            files.sort();
            passed_over.extend(files.extract_if(.., |path: &mut PathBuf| !is_drop_in(path)));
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
}

/// The rest of a name that starts with `prefix`, in any letter case.
fn after<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    let (start, rest) = name.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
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
