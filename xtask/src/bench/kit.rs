//! What the tables are measured with: the libraries, and the programs built against them.

use std::cell::RefCell;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::figures::{Samples, digits};
use super::pair::Contender;
use super::{Args, Table};
use crate::install::Build;
use crate::needs::{self, Need};
use crate::process::Checked;
use crate::workspace::{Workspace, root};

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Shm,
    Tcp,
}

impl Transport {
    pub const BOTH: [Self; 2] = [Self::Shm, Self::Tcp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
        }
    }

    /// The best settings known for UCX.
    fn tuning(self) -> &'static str {
        match self {
            Self::Shm => "UCX_TLS=posix,self UCX_POSIX_SEG_SIZE=32k",
            Self::Tcp => "UCX_TCP_TX_SEG_SIZE=128k UCX_TCP_RX_SEG_SIZE=256k UCX_RNDV_THRESH=256k",
        }
    }
}

pub struct Kit<'a> {
    pub args: &'a Args,
    /// For programs and results.
    pub folder: PathBuf,
    pub ucx: PathBuf,
    pub ucx_libraries: PathBuf,
    /// Has shm, tcp and libucp, and the command if a table needs it.
    pub polyrail: PathBuf,
    /// Has every plugin that this machine can build.
    pub full_polyrail: PathBuf,
    /// The program on the Rust API, if a table needs it. It is always built from this tree.
    pub rust: Option<PathBuf>,
    /// A line of Markdown for each figure in which Polyrail was slower than a rival.
    pub losses: RefCell<String>,
}

impl<'a> Kit<'a> {
    /// Builds everything first, so that no compiler disturbs a measurement.
    pub fn gather(workspace: &Workspace, args: &'a Args) -> Result<Self> {
        let folder = workspace.target_directory.join("bench");
        fs::create_dir_all(&folder)?;
        let ucx = find_or_fetch(&folder, args.ucx.as_deref(), "ucx", "ucx=1.22")?;
        let [polyrail, full_polyrail] = match &args.polyrail {
            Some(prefix) => [absolute(prefix)?, absolute(prefix)?],
            None => build_polyrail(workspace, args)?,
        };
        let kit = Self {
            args,
            folder,
            ucx_libraries: folder_with("libucp.so.0", &ucx)?,
            ucx,
            polyrail,
            full_polyrail,
            rust: (args
                .wants(Table::Rust)
                .then(|| super::rust::build(&args.profile)))
            .transpose()?,
            losses: RefCell::default(),
        };
        kit.compile("bare_shm", "bare_shm", |cc| cc)?;
        kit.compile("bare_tcp", "bare_tcp", |cc| cc)?;
        for program in ["ucp", "operations"] {
            kit.compile(program, program, |cc| {
                cc.arg("-isystem").arg(kit.ucx.join("include"));
                cc.arg(kit.ucx_libraries.join("libucp.so.0"));
                cc.arg("-Wl,--allow-shlib-undefined")
            })?;
        }
        Ok(kit)
    }

    /// Builds `xtask/bench/SOURCE.c` as `program` in the folder.
    pub fn compile(
        &self,
        source: &str,
        program: &str,
        link: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<()> {
        let mut cc = Command::new("cc");
        cc.args(["-O3", "-Wall", "-Wextra", "-o"]);
        cc.arg(self.folder.join(program));
        cc.arg(root().join(format!("xtask/bench/{source}.c")));
        link(&mut cc).arg("-ldl").run()
    }

    /// How many times faster Polyrail was than a rival in each round. It notes a row that loses.
    pub fn over(&self, row: &str, rival: &str, theirs: &Samples, ours: &Samples) -> Samples {
        let ratio = theirs.over(ours);
        if ratio.median() < 0.995 {
            let loss = format!("- {row}: {} of {rival}\n", digits(ratio.median()));
            self.losses.borrow_mut().push_str(&loss);
        }
        ratio
    }

    pub fn ucx_version(&self) -> Result<String> {
        let header = fs::read_to_string(self.ucx.join("include/ucp/api/ucp_version.h"))?;
        let number = |name| {
            let mut lines = header.lines();
            let number = lines.find_map(|line| line.strip_prefix(name));
            number.map_or("?", str::trim)
        };
        let names = ["#define UCP_API_MAJOR", "#define UCP_API_MINOR"];
        Ok(names.map(number).join("."))
    }

    /// The words that run one of our programs on the two CPUs.
    pub fn pinned(&self, program: &str) -> Vec<PathBuf> {
        let cpus = self.args.cpus.iter().map(|cpu| cpu.to_string().into());
        [self.folder.join(program)]
            .into_iter()
            .chain(cpus)
            .collect()
    }

    pub fn floor(&self, transport: Transport) -> Contender {
        let words = self.pinned(&format!("bare_{}", transport.name()));
        Contender::new("the floor", words, transport)
    }

    pub fn on_ucx(&self, transport: Transport, processes: u16) -> Contender {
        self.ucp_program("UCX", &self.ucx_libraries, transport, processes)
    }

    pub fn on_tuned_ucx(&self, transport: Transport) -> Contender {
        self.on_ucx(transport, 2)
            .with(transport.tuning().split(' '))
    }

    pub fn on_polyrail(&self, prefix: &Path, transport: Transport, processes: u16) -> Contender {
        self.ucp_program("Polyrail", &libucp_folder(prefix), transport, processes)
            .with(&self.args.set)
    }

    fn ucp_program(
        &self,
        name: &'static str,
        libraries: &Path,
        transport: Transport,
        processes: u16,
    ) -> Contender {
        let mut words = self.pinned("ucp");
        words.push(processes.to_string().into());
        Contender::new(name, words, transport)
            .with([format!("LD_LIBRARY_PATH={}", libraries.display())])
            .on_libucp_under(libraries)
    }
}

pub fn libucp_folder(polyrail: &Path) -> PathBuf {
    polyrail.join("lib/polyrail/ucx")
}

/// The library directory of `prefix` that holds `file`.
pub fn folder_with(file: &str, prefix: &Path) -> Result<PathBuf> {
    let debian = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let folders = ["lib", "lib64", &debian].map(|name| prefix.join(name));
    let found = folders.into_iter().find(|at| at.join(file).exists());
    found.with_context(|| format!("there is no lib/{file} under {}", prefix.display()))
}

/// The prefix that the flag or `BENCH_NAME` gives, or else conda-forge's build of `specification`.
pub fn find_or_fetch(
    folder: &Path,
    flag: Option<&Path>,
    name: &str,
    specification: &str,
) -> Result<PathBuf> {
    let variable = env::var_os(format!("BENCH_{}", name.to_uppercase()));
    let variable = variable.filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(given) = flag.or(variable.as_deref()) {
        ensure!(given.is_dir(), "no {name} at {}", given.display());
        return Ok(absolute(given)?);
    }
    let prefix = folder.join(format!("conda-{name}"));
    // Written last, so that an interrupted installation is repeated.
    let complete = prefix.join("complete");
    if !complete.exists() {
        let what = format!("without BENCH_{}, this", name.to_uppercase());
        needs::require(&what, &[Need::Tool("micromamba")])?;
        Command::new("micromamba")
            .args(["create", "--yes", "--quiet", "--prefix"])
            .arg(&prefix)
            .args(["--override-channels", "--channel=conda-forge"])
            .args(specification.split(' '))
            .text()?;
        fs::write(complete, "")?;
    }
    Ok(prefix)
}

/// The groups are built apart, so that the choice of tables never makes Cargo rebuild one.
fn build_polyrail(workspace: &Workspace, args: &Args) -> Result<[PathBuf; 2]> {
    let build = |parts| Build::of(parts, &args.profile).run(workspace, "lib".as_ref());
    let library = build(&["shm", "tcp", "ucx"])?;
    let prefix = library.install_in_target(workspace, "bench/polyrail")?;
    let full = library.install_in_target(workspace, "bench/full-polyrail")?;
    use Table::{Applications, Mpi, Ofi, Overlap, Patterns, Perftest};
    if [Perftest, Mpi, Patterns, Overlap, Applications, Ofi]
        .iter()
        .any(|&it| args.wants(it))
    {
        build(&["core"])?.install(&prefix)?;
    }
    if args.wants(Table::Tls) || args.wants(Table::Flows) {
        build(&["tls"])?.install(&prefix)?;
    }
    if args.wants(Table::Ofi) {
        build(&["ofi"])?.install(&prefix)?;
    }
    if args.wants(Table::Modules) {
        let every = Build::of(&[], &args.profile).choose()?;
        let names = every.iter().map(|part| part.name);
        let others = Vec::from_iter(
            names.filter(|n| ["tls", "ib", "cuda", "rocm", "gni", "ofi"].contains(n)),
        );
        let built = Build::of(&others, &args.profile).run(workspace, "lib".as_ref())?;
        built.install(&full)?;
    }
    Ok([prefix, full])
}
