//! `polyrail new-plugin`: a working transport for a vendor to start from.
//!
//! The sources are the examples of `examples/`, under another name.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use polyrail_config::{Config, KNOWN_MODULES};

use crate::output;

/// The name is part of a socket's, which is short.
const LONGEST_NAME: usize = 32;
/// Words of the allow lists and the settings, and the names of the crates that a plugin uses.
const RESERVED: &[&str] = &[
    "all",
    "none",
    "self",
    "config",
    "policy",
    "abi",
    "plugin_api",
];
/// Marks the lines that let the C example build with the first release's header.
const FOR_OLD_HEADERS: &str = "/* Not in 0.1.0. */";

/// Write a small working transport into a new folder
#[derive(clap::Args)]
pub struct Args {
    /// The name of the module, its transport and the folder
    name: String,
    /// The language
    #[arg(long)]
    lang: Language,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Language {
    C,
    Rust,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let name = &args.name;
    check_name(name)?;
    let (files, build) = match args.lang {
        Language::C => (c_files(name)?, "make"),
        Language::Rust => (rust_files(name)?, "cargo build"),
    };
    fs::create_dir(name).with_context(|| format!("cannot create the folder {name}"))?;
    for (file, text) in files {
        let path = Path::new(name).join(file);
        (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    output::line(format_args!(
        "Wrote {name}/. Next: cd {name} && {build} && polyrail check {name}"
    ))?;
    Ok(ExitCode::SUCCESS)
}

/// A name that passes needs no quoting in C, Rust, TOML, a Makefile or a shell.
fn check_name(name: &str) -> Result<()> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
    ensure!(
        name.starts_with(|c: char| c.is_ascii_lowercase())
            && name.chars().all(is_allowed)
            && !name.ends_with('_')
            && name.len() <= LONGEST_NAME,
        "{name:?} cannot be a plugin's name; use up to {LONGEST_NAME} lower-case letters, digits and inner underscores, with a letter first"
    );
    let mut config = Config::defaults();
    let is_table =
        (config.entries().iter()).any(|it| it.setting.name.split('.').next() == Some(name));
    let is_ours = KNOWN_MODULES
        .iter()
        .any(|it| it.0 == name || it.1.contains(&name));
    config.set_ucx("TLS", name)?;
    let is_ucx_alias = config.list("transports").to_string() != name;
    ensure!(
        !(RESERVED.contains(&name) || is_table || is_ours || is_ucx_alias),
        "{name} already means something in Polyrail's or UCX's settings; choose another name"
    );
    Ok(())
}

/// A file or folder of this installation's development part.
fn installed(inside: &str) -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let path = program.ancestors().nth(2).unwrap_or(&program).join(inside);
    ensure!(
        path.exists(),
        "{} is missing; install the package polyrail-dev, or the part `dev` of `cargo xtask install`",
        path.display()
    );
    Ok(path)
}

fn text_of(path: &Path) -> Result<&str> {
    let text = path
        .to_str()
        .filter(|text| !text.contains(char::is_control));
    text.with_context(|| {
        format!("a build file cannot name {path:?}; move Polyrail to a plainer path")
    })
}

/// Replaces each `@KEY@` in one pass, so that no value is taken for a key.
fn fill(template: &str, values: &[(&str, &str)]) -> String {
    let (mut filled, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('@') {
        let known = values
            .iter()
            .find_map(|(key, value)| Some((*value, after.strip_prefix(key)?.strip_prefix('@')?)));
        let (value, after) = known.unwrap_or(("@", after));
        filled.extend([before, value]);
        rest = after;
    }
    filled + rest
}

fn readme(name: &str, source: &str, build: &str, output: &str) -> (String, String) {
    let values = [
        ("NAME", name),
        ("SOURCE", source),
        ("BUILD", build),
        ("OUTPUT", output),
    ];
    (
        "README.md".into(),
        fill(include_str!("../templates/README.md.in"), &values),
    )
}

fn c_files(name: &str) -> Result<Vec<(String, String)>> {
    let for_make = |path: &Path| anyhow::Ok(text_of(path)?.replace('$', "$$").replace('#', "\\#"));
    installed("include/polyrail/plugin.h")?;
    let plugins = polyrail_loader::own_directory().context("cannot tell where Polyrail is")?;
    let (include, plugins) = (for_make(&installed("include")?)?, for_make(&plugins)?);
    let values = [
        ("NAME", name),
        ("INCLUDE_DIR", &include),
        ("PLUGIN_DIR", &plugins),
    ];
    let lines = include_str!("../templates/plugin.c").split_inclusive('\n');
    let source = String::from_iter(lines.filter(|line| !line.contains(FOR_OLD_HEADERS)));
    // Functions keep one prefix, since NAME_open could be the C library's.
    let source = source.replace("cuds_", "plugin_").replace("cuds", name);
    Ok(vec![
        readme(name, &format!("{name}.c"), "make", "$PWD"),
        (format!("{name}.c"), source),
        (
            "Makefile".into(),
            fill(include_str!("../templates/Makefile.in"), &values),
        ),
    ])
}

fn rust_files(name: &str) -> Result<Vec<(String, String)>> {
    // A JSON string is a TOML string too.
    let api = serde_json::to_string(text_of(&installed("share/polyrail/rust/plugin-api")?)?)?;
    let values = [("NAME", name), ("API_DIR", &api)];
    let source = include_str!("../templates/plugin.rs").replace("Uds", "Plugin");
    Ok(vec![
        readme(name, "src/lib.rs", "cargo build", "$PWD/target/debug"),
        ("src/lib.rs".into(), source.replace("uds", name)),
        (
            "Cargo.toml".into(),
            fill(include_str!("../templates/Cargo.toml.in"), &values),
        ),
    ])
}
