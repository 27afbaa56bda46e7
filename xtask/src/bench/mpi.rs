//! An MPI program on Polyrail, on UCX, and on the MPI's own choice of transport.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::figures::Unit::{self, Bandwidth, Rate, Time};
use super::figures::markdown;
use super::kit::{Kit, Transport, find_or_fetch, folder_with};
use super::pair::{Contender, Job, take_turns};

#[rustfmt::skip]
pub const ROWS: &[(&str, &str, usize, Unit)] = &[
    ("latency, 8 B", "latency", 8, Time),
    ("rate, 8 B", "stream", 8, Rate),
    ("latency, 4 KiB", "latency", 4 << 10, Time),
    ("latency, 64 KiB", "latency", 64 << 10, Time),
    ("bandwidth, 64 KiB", "stream", 64 << 10, Bandwidth(64 << 10)),
    ("bandwidth, 1 MiB", "stream", 1 << 20, Bandwidth(1 << 20)),
];

pub struct Mpi {
    pub name: &'static str,
    title: &'static str,
    pub conda: &'static str,
    transport: Transport,
    launcher_flags: &'static str,
    /// The variables that send all traffic through libucp.
    pub through_ucp: &'static str,
    rival: &'static str,
    pub through_rival: &'static str,
}

const OPEN_MPI: Mpi = Mpi {
    name: "openmpi",
    title: "Open MPI over shared memory",
    conda: "openmpi=5 ucx=1.22",
    transport: Transport::Shm,
    launcher_flags: "--allow-run-as-root --bind-to none -n 2",
    through_ucp: "OMPI_MCA_pml=ucx OMPI_MCA_opal_common_ucx_tls=any OMPI_MCA_opal_common_ucx_devices=any",
    rival: "ob1 with sm",
    through_rival: "OMPI_MCA_pml=ob1 OMPI_MCA_btl=sm,self",
};

pub const MPICH: Mpi = Mpi {
    name: "mpich",
    title: "MPICH over TCP",
    conda: "mpich=5 ucx=1.22",
    transport: Transport::Tcp,
    launcher_flags: "-launcher fork -hosts 127.0.0.1 -n 2",
    through_ucp: "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ucx",
    rival: "libfabric",
    through_rival: "MPIR_CVAR_NOLOCAL=1 MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=lo",
};

impl Mpi {
    /// Builds the program, and gives the words that start it.
    pub fn build(&self, kit: &Kit, prefix: &Path) -> Result<Vec<PathBuf>> {
        let libraries = folder_with("libmpi.so", prefix)?;
        kit.compile("mpi", self.name, |cc| {
            cc.arg("-isystem").arg(prefix.join("include"));
            cc.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(&libraries);
            cc.arg(libraries.join("libmpi.so"));
            cc.arg("-Wl,--allow-shlib-undefined")
        })?;

        let mut launch = vec![prefix.join("bin/mpiexec")];
        launch.extend(self.launcher_flags.split(' ').map(PathBuf::from));
        launch.extend(kit.pinned(self.name));
        Ok(launch)
    }
}

pub fn tables(kit: &Kit) -> Result<String> {
    let open_mpi = table(kit, &OPEN_MPI, kit.args.openmpi.as_deref())?;
    Ok(open_mpi + &table(kit, &MPICH, kit.args.mpich.as_deref())?)
}

fn table(kit: &Kit, mpi: &Mpi, flag: Option<&Path>) -> Result<String> {
    let args = kit.args;
    let name = |row: &str| format!("{} {row}", mpi.transport.name());
    let rows = Vec::from_iter(ROWS.iter().filter(|row| args.wants_row(&name(row.0))));
    if rows.is_empty() {
        return Ok(String::new());
    }
    let prefix = find_or_fetch(&kit.folder, flag, mpi.name, mpi.conda)?;
    let launch = mpi.build(kit, &prefix)?;
    let run = [kit.polyrail.join("bin/polyrail"), "run".into(), "--".into()];
    let contenders = [
        Contender::new(mpi.rival, launch.clone(), mpi.transport).with(mpi.through_rival.split(' ')),
        Contender::new("UCX", launch.clone(), mpi.transport).with(mpi.through_ucp.split(' ')),
        Contender::new("Polyrail", [&run[..], &launch].concat(), mpi.transport)
            .with(mpi.through_ucp.split(' '))
            .with(&args.set)
            .on_libucp_under(&kit.polyrail),
    ];
    let jobs = Vec::from_iter(rows.iter().map(|row| Job::Run(row.1, row.2, false)));
    let samples = take_turns(&contenders, &jobs, args.rounds, args.seconds)?;

    let lines = rows.iter().zip(samples).map(|(row, samples)| {
        let [rival, ucx, ours] = &samples;
        let mut line = vec![name(row.0)];
        line.extend(samples.iter().map(|samples| row.3.show(samples)));
        line.extend([rival, ucx].map(|other| other.over(ours).spread()));
        line
    });
    let over_rival = format!("Over {}", mpi.rival);
    let headings = [mpi.rival, "UCX", "Polyrail", &over_rival, "Over UCX"];
    Ok(markdown(mpi.title, &headings, &Vec::from_iter(lines)))
}
