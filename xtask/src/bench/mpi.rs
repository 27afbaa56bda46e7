//! An MPI program on Polyrail, on UCX, and on the MPI's own choice of transport.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::figures::Unit::{self, Bandwidth, Rate, Time};
use super::figures::{Samples, digits, markdown, mean, size};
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

/// Each with its test in `mpi.c`, and its sizes. All run with warm buffers and with rewritten ones.
#[rustfmt::skip]
const PATTERNS: &[(&str, &str, &[usize])] = &[
    ("exchange", "exchange", &[8, 4 << 10, 64 << 10, 1 << 20, 16 << 20]),
    ("strided exchange", "strided", &[4 << 10, 4 << 20]),
    ("allreduce", "allreduce", &[8, 64 << 10, 4 << 20]),
    ("all-to-all", "alltoall", &[1 << 10, 256 << 10]),
    ("early messages", "early", &[64, 16 << 10]),
    ("blocking sends", "blocking", &[64]),
];

/// The time that one side waits in each round, while the other is away for 2 ms or it sleeps for 4.
#[rustfmt::skip]
const ABSENCES: &[(&str, &str, usize)] = &[
    ("receive of 256 KiB while the sender computes", "sender-computes", 256 << 10),
    ("32 sends of 64 B while the receiver computes", "burst", 64),
    ("32 sends of 1 KiB while the receiver computes", "burst", 1 << 10),
    ("250 sends of 4 KiB while the receiver computes", "long-burst", 4 << 10),
    ("lock, put and unlock while the target computes", "passive", 8),
    ("transfer of 4 MiB while nobody sleeps", "latency", 4 << 20),
    ("transfer of 4 MiB left after the sender sleeps", "sender-sleeps", 4 << 20),
    ("transfer of 4 MiB left after the receiver sleeps", "receiver-sleeps", 4 << 20),
];

struct Row {
    name: String,
    job: Job,
    unit: Unit,
}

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

pub const OPEN_MPI: Mpi = Mpi {
    name: "openmpi",
    title: "Open MPI over shared memory",
    conda: "openmpi=5 ucx=1.22",
    transport: Transport::Shm,
    launcher_flags: "--allow-run-as-root --bind-to none -n 2",
    through_ucp: "OMPI_MCA_pml=ucx OMPI_MCA_osc=ucx OMPI_MCA_opal_common_ucx_tls=any OMPI_MCA_opal_common_ucx_devices=any",
    rival: "ob1 with sm",
    through_rival: "OMPI_MCA_pml=ob1 OMPI_MCA_btl=sm,self OMPI_MCA_osc=^ucx",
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

pub fn point_to_point(kit: &Kit) -> Result<String> {
    let rows = ROWS.iter().map(|&(name, test, bytes, unit)| Row {
        name: name.to_owned(),
        job: Job::Run(test, bytes, false),
        unit,
    });
    tables(kit, "point to point", &Vec::from_iter(rows))
}

pub fn patterns(kit: &Kit) -> Result<String> {
    let mut rows = Vec::new();
    for &(name, test, sizes) in PATTERNS {
        for &bytes in sizes {
            rows.extend(
                [(false, "warm"), (true, "rewritten")].map(|(rewrite, buffers)| Row {
                    name: format!("{name}, {}, {buffers}", size(bytes)),
                    job: Job::Run(test, bytes, rewrite),
                    unit: Time,
                }),
            );
        }
    }
    tables(kit, "patterns of applications", &rows)
}

pub fn overlap(kit: &Kit) -> Result<String> {
    let rows = ABSENCES.iter().map(|&(name, test, bytes)| Row {
        name: name.to_owned(),
        job: Job::Run(test, bytes, false),
        unit: Time,
    });
    tables(kit, "while one side is away", &Vec::from_iter(rows))
}

fn tables(kit: &Kit, subject: &str, rows: &[Row]) -> Result<String> {
    let (open_mpi, mpich) = (kit.args.openmpi.as_deref(), kit.args.mpich.as_deref());
    Ok(table(kit, (&OPEN_MPI, open_mpi), subject, rows)?
        + &table(kit, (&MPICH, mpich), subject, rows)?)
}

fn table(
    kit: &Kit,
    (mpi, flag): (&Mpi, Option<&Path>),
    subject: &str,
    rows: &[Row],
) -> Result<String> {
    let args = kit.args;
    let name = |row: &Row| format!("{} {}", mpi.transport.name(), row.name);
    let rows = Vec::from_iter(rows.iter().filter(|row| args.wants_row(&name(row))));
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
    let jobs = Vec::from_iter(rows.iter().map(|row| row.job));
    let samples = take_turns(&contenders, &jobs, args.rounds, args.seconds)?;

    let (mut lines, mut ratios) = (Vec::new(), Vec::<[Samples; 2]>::new());
    for (row, samples) in rows.iter().zip(samples) {
        let ([rival, ucx, ours], mut line) = (&samples, vec![name(row)]);
        let over = [(mpi.rival, rival), ("UCX", ucx)];
        let over =
            over.map(|(rival, theirs)| kit.over(&format!("MPI, {}", line[0]), rival, theirs, ours));
        line.extend(samples.iter().map(|samples| row.unit.show(samples)));
        line.extend(over.iter().map(Samples::spread));
        lines.push(line);
        ratios.push(over);
    }
    let means = [0, 1].map(|rival| digits(mean(ratios.iter().map(|it| &it[rival]))));
    let line = ["Geometric mean", "", "", "", &means[0], &means[1]];
    lines.push(line.map(str::to_owned).to_vec());
    let over_rival = format!("Over {}", mpi.rival);
    let headings = [mpi.rival, "UCX", "Polyrail", &over_rival, "Over UCX"];
    Ok(markdown(
        &format!("{}: {subject}", mpi.title),
        &headings,
        &lines,
    ))
}
