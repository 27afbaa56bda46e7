//! `polyrail manuals`: man pages and shell completions, which `cargo xtask install` asks for.

use std::{fs, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::{Generator, Shell};

/// Write the man pages and shell completions under a `share` directory
#[derive(clap::Args)]
pub struct Args {
    /// The directory, such as /usr/share
    share: PathBuf,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let directory = |name: &str| {
        let path = args.share.join(name);
        fs::create_dir_all(&path)
            .with_context(|| format!("cannot create {}", path.display()))
            .map(|()| path)
    };
    clap_mangen::generate_to(crate::Cli::command(), directory("man/man1")?)?;
    let mut command = crate::Cli::command().bin_name("polyrail");
    command.build();
    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", "polyrail"),
        (Shell::Zsh, "zsh/site-functions", "_polyrail"),
        (Shell::Fish, "fish/vendor_completions.d", "polyrail.fish"),
    ] {
        let mut script = fs::File::create(directory(folder)?.join(file))?;
        shell.try_generate(&command, &mut script)?;
    }
    Ok(ExitCode::SUCCESS)
}
