//! The tables of `docs/configuration.md` are generated from the declared settings.

use std::env;
use std::sync::Mutex;

use super::*;

fn is_updating() -> bool {
    env::var_os("UPDATE_DOCS").is_some()
}

/// Compares the page's block `name` with `table`, or replaces it. `suite` is how to run the caller.
fn check_block(name: &str, table: &str, suite: &str) {
    static PAGE: Mutex<()> = Mutex::new(());
    let _writer = PAGE.lock();
    let path = in_repository("docs/configuration.md");
    let page = fs::read_to_string(&path).unwrap();
    let (start, end) = (format!("<!-- generated: {name} -->\n"), "<!-- end -->");
    let (before, rest) = page
        .split_once(&start)
        .unwrap_or_else(|| panic!("the page lacks {start}"));
    let (found, after) = rest.split_once(end).unwrap();
    if is_updating() {
        fs::write(path, [before, &start, table, end, after].concat()).unwrap();
    } else {
        let advice = format!("run `UPDATE_DOCS=1 cargo xtask test {suite}`");
        assert!(
            found == table,
            "the {name} table of docs/configuration.md is stale; {advice}"
        );
    }
}

/// The table of one module's settings, or with `None` of the host's.
fn table(config: &Value, module: Option<&str>) -> String {
    let row = |setting: &Value| {
        let cell = |field: &str| setting[field].as_str().unwrap().replace('|', "\\|");
        let [key, kind, default, help] = ["key", "kind", "default", "help"].map(cell);
        let default = if default.is_empty() {
            default
        } else {
            format!("`{default}`")
        };
        format!("| `{key}` | {kind} | {default} | {help} |\n")
    };
    let settings = config["settings"].as_array().unwrap().iter();
    let rows: String = settings
        .filter(|setting| setting["module"].as_str() == module)
        .map(row)
        .collect();
    match (module, rows.is_empty()) {
        (_, true) => String::new(),
        (None, _) => format!("| Key | Kind | Default | Meaning |\n|---|---|---|---|\n{rows}"),
        (Some(module), _) => format!(
            "### {module}\n\n| Key | Kind | Default | Meaning |\n|---|---|---|---|\n{rows}\n"
        ),
    }
}

#[test]
fn the_hosts_settings_are_current() {
    check_block("host", &table(&json("config", &[]), None), "cli");
}

#[test]
fn the_ucx_counterparts_are_current() {
    let mut keys = Vec::<(String, String)>::new();
    for (name, key) in polyrail_config::ucx_counterparts() {
        match keys.last_mut().filter(|last| last.0 == name) {
            Some((_, keys)) => *keys += &format!(", `{key}`"),
            None => keys.push((name, format!("`{key}`"))),
        }
    }
    let rows = (keys.iter()).map(|(name, keys)| format!("| `UCX_{name}` | {keys} |\n"));
    check_block(
        "ucx",
        &format!(
            "| Variable | Sets |\n|---|---|\n{}",
            String::from_iter(rows)
        ),
        "cli",
    );
}

#[test]
#[ignore = "needs every plugin built: cargo xtask test plugin-files"]
fn the_plugins_settings_are_current() {
    // With no device allowed, each plugin declares its settings and opens nothing.
    let variables = [
        ("POLYRAIL_PLUGIN_PATH", build_folder().to_str().unwrap()),
        ("POLYRAIL_DEVICES", "none"),
    ];
    let config = json("config", &variables);
    for (name, file) in plugins() {
        match polyrail_loader::open(&file) {
            Ok(_) => check_block(&name, &table(&config, Some(&name)), "plugin-files"),
            Err(refusal) if is_updating() => {
                eprintln!("the {name} table is left as it is: {refusal}")
            }
            Err(refusal) => panic!("{}: {refusal}", file.display()),
        }
    }
}
