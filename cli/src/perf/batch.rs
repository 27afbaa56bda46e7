//! Batch files: each line is a name and the options of a test. Several files multiply.

use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{CommandFactory, FromArgMatches, Parser};

use super::case::Case;
use super::options::Options;

const MAX_FILE: u64 = 1 << 20;
const MAX_COMBINATIONS: usize = 10_000;

#[derive(Parser)]
#[command(
    no_binary_name = true,
    args_override_self = true,
    disable_help_flag = true
)]
struct LineSyntax {
    #[command(flatten)]
    options: Options,
}

struct Line {
    place: String,
    name: String,
    words: Vec<String>,
}

/// Every combination of one line from each file, over the command line's own options.
pub fn cases(files: &[PathBuf]) -> Result<Vec<Case>> {
    let files: Vec<_> = files.iter().map(|path| read(path)).collect::<Result<_>>()?;
    let mut combinations: Vec<Vec<&Line>> = vec![Vec::new()];
    for lines in &files {
        ensure!(
            combinations.len() * lines.len() <= MAX_COMBINATIONS,
            "the batch files describe over {MAX_COMBINATIONS} tests"
        );
        combinations = (combinations.iter())
            .flat_map(|earlier| lines.iter().map(|line| [earlier, &[line][..]].concat()))
            .collect();
    }

    let mut command = crate::Cli::command();
    let mut cases = Vec::new();
    for lines in combinations {
        let words = lines
            .iter()
            .flat_map(|line| &line.words)
            .map(OsString::from);
        let matches = command.try_get_matches_from_mut(std::env::args_os().chain(words))?;
        let options =
            Options::from_arg_matches(matches.subcommand_matches("perf").unwrap_or(&matches))?;
        let names = Vec::from_iter(lines.iter().map(|line| line.name.clone()));
        let places = Vec::from_iter(lines.iter().map(|line| line.place.as_str()));
        cases.extend(
            options
                .cases(&names)
                .with_context(|| places.join(" with "))?,
        );
    }
    Ok(cases)
}

fn read(path: &Path) -> Result<Vec<Line>> {
    let file = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|opened| opened.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the batch file {file}"))?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE,
        "the batch file {file} is over 1 MiB"
    );
    ensure!(
        !bytes.contains(&0),
        "the batch file {file} is UTF-16 or not text; save it as UTF-8"
    );

    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    let mut lines = Vec::new();
    for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\n', '\r'])) {
        let place = format!("{file}:{number}");
        let mut words = line
            .split_whitespace()
            .take_while(|word| !word.starts_with('#'));
        let Some(name) = words.next().map(str::to_owned) else {
            continue;
        };
        ensure!(
            !name.starts_with('-'),
            "{place}: a line starts with a name for its test, not {name}"
        );
        let words = Vec::from_iter(words.map(str::to_owned));
        LineSyntax::try_parse_from(&words).map_err(|error| {
            let error = error.to_string();
            let cause = error.trim_start_matches("error: ").split("\n\n").next();
            anyhow!("{place}: {}", cause.unwrap_or_default())
        })?;
        lines.push(Line { place, name, words });
    }
    ensure!(!lines.is_empty(), "the batch file {file} has no test");
    Ok(lines)
}
