//! Settings as sites, users and programs give them.

mod files;
mod modules;
mod policy;
mod ucx;
mod ucx_conf;
mod values;

use std::fs;

use polyrail_config::{Config, ConfigError, Sources};
use tempfile::TempDir;

/// A machine whose site directory is `etc`, and whose user's home is `home`.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn with_site_file(text: impl AsRef<[u8]>) -> Self {
        let machine = Self::new();
        machine.write("etc/polyrail.toml", text);
        machine
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn write(&self, name: &str, text: impl AsRef<[u8]>) -> String {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        self.path(name)
    }

    fn sources(&self, variables: &[(&str, &str)]) -> Sources {
        let home = self.path("home");
        let variables = variables.iter().copied().chain([("HOME", home.as_str())]);
        Sources::new(self.path("etc"), variables)
    }

    fn load(&self, variables: &[(&str, &str)]) -> Result<Config, ConfigError> {
        Config::load_from(&self.sources(variables))
    }
}

fn from_variables(variables: &[(&str, &str)]) -> Config {
    Machine::new().load(variables).unwrap()
}

fn shown(config: &Config, key: &str) -> String {
    config.entry(key).unwrap().value.to_string()
}

fn origin(config: &Config, key: &str) -> String {
    config.entry(key).unwrap().origin.to_string()
}

#[track_caller]
fn assert_says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    assert!(!text.contains('\n'), "not one line: {text}");
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}
