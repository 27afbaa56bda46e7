//! Generates `plugin.h` from the Rust tables.

mod polish;

use anyhow::{Result, anyhow};
use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use std::path::{Path, PathBuf};

/// The header that is installed.
pub const HEADER: &str = "plugin-api/include/polyrail/plugin.h";
/// The Rust tables that it is generated from.
pub const TABLES: &str = "plugin-api/abi/src";
/// The frozen copy of the header.
pub const FROZEN_HEADER: &str = "tests/abi-v1/include/polyrail/plugin.h";
/// The frozen copy of the Rust tables.
pub const FROZEN_TABLES: &str = "tests/abi-v1/tables/src";

/// A path in the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// The text of the header for the tables in the folder `tables`.
pub fn header(tables: &str) -> Result<String> {
    let folder = in_repository(tables);
    let mut types = Vec::new();
    for file in std::fs::read_dir(&folder)? {
        let source = std::fs::read_to_string(file?.path())?;
        types.extend(source.lines().filter_map(declared_type).map(str::to_owned));
    }
    types.sort();

    let mut config = Config {
        language: Language::C,
        style: Style::Both,
        no_includes: true,
        usize_is_size_t: true,
        documentation_style: DocumentationStyle::Doxy,
        ..Config::default()
    };
    config.export.prefix = Some(polish::PREFIX.to_owned());
    config.export.include = types;
    let builder = Builder::new().with_config(config);
    let bindings = builder.with_src(folder.join("lib.rs")).generate();
    let mut raw = Vec::new();
    bindings
        .map_err(|error| anyhow!("{error}"))?
        .write(&mut raw);

    let (prologue, epilogue) = (include_str!("prologue.h"), include_str!("epilogue.h"));
    let body = polish::polish(&String::from_utf8(raw)?);
    Ok(format!("{prologue}\n{}\n\n{epilogue}", body.trim()))
}

fn declared_type(line: &str) -> Option<&str> {
    let rest = line.strip_prefix("pub struct ");
    let rest = rest.or(line.strip_prefix("pub type "))?;
    rest.split(|c: char| !c.is_alphanumeric()).next()
}
