//! `polyrail run`: starts a UCX program, or its launcher, on Polyrail's `libucp.so.0`.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::output;

/// Without these, Open MPI uses UCX only where it sees Mellanox hardware.
const OPEN_MPI: &[(&str, &str)] = &[
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
];

/// Run a UCX program, such as Dask or NIXL, or the launcher of an MPI or OpenSHMEM job, on Polyrail
#[derive(clap::Args)]
pub struct Args {
    /// Whether Polyrail's libucs, libucm and libuct stand in too; auto is only where there is no UCX
    #[arg(long, default_value = "auto", value_name = "WHEN")]
    companions: Companions,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Companions {
    Auto,
    Always,
    Never,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let folder = library_folder()?;
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    // Preloading also beats a program's RPATH, and the copy of UCX in a wheel, whatever its name.
    command.env(
        "LD_PRELOAD",
        prepend(&folder.join("libucp.so.0"), "LD_PRELOAD"),
    );
    let companions = match args.companions {
        Companions::Auto => !has_libucs(),
        Companions::Always => true,
        Companions::Never => false,
    };
    if companions {
        command.env("LD_LIBRARY_PATH", prepend(&folder, "LD_LIBRARY_PATH"));
    }
    // NIXL can bind its plugin to the UCX in its wheel ahead of anything preloaded.
    command.env("NIXL_UCX_DEEPBIND", "0");
    // AddressSanitizer objects to any library ahead of its own, though this one replaces nothing of libc.
    let link_order = Path::new("verify_asan_link_order=0");
    command.env("ASAN_OPTIONS", prepend(link_order, "ASAN_OPTIONS"));
    command.env(format!("UCX_{}", polyrail_config::UCX_TELLTALE), "1");
    let unset = OPEN_MPI
        .iter()
        .filter(|(name, _)| env::var_os(name).is_none());
    // Becoming the program passes on its signals and its exit status.
    let error = command.envs(unset.copied()).exec();
    output::note(format_args!(
        "polyrail: cannot run {:?}: {error}",
        args.command[0]
    ));
    Ok(match error.kind() {
        ErrorKind::NotFound => 127.into(),
        _ => 126.into(),
    })
}

fn library_folder() -> Result<PathBuf> {
    let plugins = polyrail_loader::own_directory().context("cannot tell where Polyrail is")?;
    let folder = plugins.join("ucx");
    ensure!(
        folder.join("libucp.so.0").is_file(),
        "there is no libucp.so.0 in {}; install the package polyrail-ucx, or use `cargo xtask install`",
        folder.display()
    );
    ensure!(
        !(folder.as_os_str().as_bytes().iter()).any(|byte| b" :;".contains(byte)),
        "the dynamic loader cannot preload from {folder:?}, which has a space, colon or semicolon; move Polyrail"
    );
    Ok(folder)
}

fn prepend(path: &Path, variable: &str) -> OsString {
    let rest = env::var_os(variable).filter(|rest| !rest.is_empty());
    let parts = Vec::from_iter([path.as_os_str()].into_iter().chain(rest.as_deref()));
    parts.join(OsStr::new(":"))
}

/// Asks the dynamic loader, which lists what it would load and runs none of it.
fn has_libucs() -> bool {
    let mut listing = Command::new("/proc/self/exe");
    listing.envs([
        ("LD_TRACE_LOADED_OBJECTS", "1"),
        ("LD_PRELOAD", "libucs.so.0"),
    ]);
    let found = |output: std::process::Output| {
        String::from_utf8_lossy(&output.stdout).contains("libucs.so.0 => /")
    };
    listing.output().is_ok_and(found)
}
