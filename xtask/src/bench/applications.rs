//! Debian's LAMMPS and HPCC, on two ranks of Debian's Open MPI, over both libraries.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::figures::{Samples, Unit, markdown};
use super::kit::{Kit, Transport};
use super::mpi::OPEN_MPI;
use super::pair::{Contender, show_round};
use crate::needs::{self, Need::Debian};

/// A small melt of Lennard-Jones atoms, so that exchanging ghost atoms is much of each step.
const MELT: &str = "\
units lj
lattice fcc 0.8442
region box block 0 8 0 8 0 8
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.44 87287 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0 2.5
neigh_modify every 20 delay 0 check no
fix 1 all nve
run 2000
print \"RESULT $(pe:%.12g) $(temp:%.12g)\"
";

/// One problem of order 1,000 on a grid of 1 by 2.
#[rustfmt::skip]
const HPCC_INPUT: [&str; 36] = [
    "", "", "unused", "8", "1", "1000", "1", "80", "0", "1", "1", "2", "16.0", "1", "2", "1", "4", "1",
    "2", "1", "1", "1", "1", "1", "1", "2", "64", "0", "0", "1", "8", "", "0", "1200", "0", "40",
];

struct Application {
    name: &'static str,
    command: &'static str,
    report: &'static str,
    /// Each row, with the starts of the report's lines whose first numbers add up to its seconds.
    rows: &'static [(&'static str, &'static [&'static str])],
    /// The starts of the lines that must be the same on both libraries.
    results: &'static [&'static str],
}

const APPLICATIONS: [Application; 2] = [
    Application {
        name: "LAMMPS",
        command: "lmp -in melt -screen none",
        report: "log.lammps",
        // The first number is that of the rank that waited least for the other's computing.
        rows: &[
            ("communication", &["Comm    |"]),
            ("whole run", &["Loop time of"]),
        ],
        results: &["RESULT "],
    },
    Application {
        name: "HPCC",
        command: "hpcc",
        report: "hpccoutf.txt",
        rows: &[
            (
                "transposes of the FFT",
                &["MPIFFT_time1=", "MPIFFT_time3=", "MPIFFT_time5="],
            ),
            ("matrix transpose", &["PTRANS_time="]),
            ("random access", &["MPIRandomAccess_time="]),
        ],
        results: &[
            "Success=1",
            "HPL_RnormI=",
            "PTRANS_residual=",
            "MPIRandomAccess_Errors=",
        ],
    },
];

pub fn table(kit: &Kit) -> Result<String> {
    needs::require(
        "the table of applications",
        &[Debian("lammps"), Debian("hpcc")],
    )?;
    let folder = kit.folder.join("applications");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("melt"), MELT)?;
    fs::write(folder.join("hpccinf.txt"), HPCC_INPUT.join("\n") + "\n")?;
    let mut lines = Vec::new();
    for transport in Transport::BOTH {
        for application in &APPLICATIONS {
            if kit
                .args
                .wants_row(&format!("{} {}", transport.name(), application.name))
            {
                lines.extend(application.compare(kit, transport, &folder)?);
            }
        }
    }
    let title = "Applications on two ranks, whose results agree";
    Ok(markdown(title, &["UCX", "Polyrail", "Over UCX"], &lines))
}

impl Application {
    fn compare(&self, kit: &Kit, transport: Transport, folder: &Path) -> Result<Vec<Vec<String>>> {
        let job = "timeout 600 mpiexec.openmpi --allow-run-as-root --bind-to core -n 2";
        let job = Vec::from_iter(
            job.split(' ')
                .chain(self.command.split(' '))
                .map(PathBuf::from),
        );
        let run = [kit.polyrail.join("bin/polyrail"), "run".into(), "--".into()];
        let ucx = format!("LD_LIBRARY_PATH={}", kit.ucx_libraries.display());
        let ours = Contender::new("Polyrail", [&run[..], &job].concat(), transport);
        let contenders = [
            Contender::new("UCX", job, transport).with([ucx]),
            ours.with(["POLYRAIL_LOG=info"]).with(&kit.args.set),
        ];
        let contenders = contenders.map(|it| {
            it.with(OPEN_MPI.through_ucp.split(' '))
                .with(["OMP_NUM_THREADS=1"])
        });
        let (mut samples, mut first) = (vec![<[Samples; 2]>::default(); self.rows.len()], None);
        for round in 0..usize::from(kit.args.rounds) {
            show_round(round, kit.args.rounds);
            for index in [round % 2, 1 - round % 2] {
                let report = self.run(&contenders[index], index == 1, folder)?;
                let results = self
                    .results
                    .iter()
                    .map(|start| after(&report, start).map(str::to_owned));
                let results = results.collect::<Result<Vec<_>>>()?;
                let first = first.get_or_insert_with(|| results.clone());
                ensure!(
                    *first == results,
                    "{} gave {first:?}, then {results:?}",
                    self.name
                );
                for ((_, starts), samples) in self.rows.iter().zip(&mut samples) {
                    let parts = starts.iter().map(|start| number(&report, start));
                    samples[index].push(parts.sum::<Result<f64>>()?);
                }
            }
        }
        let lines = self
            .rows
            .iter()
            .zip(samples)
            .map(|((row, _), [ucx, ours])| {
                let name = format!("{} {}, {row}", transport.name(), self.name);
                let ratio = kit.over(&name, "UCX", &ucx, &ours).spread();
                vec![name, Unit::Time.show(&ucx), Unit::Time.show(&ours), ratio]
            });
        Ok(lines.collect())
    }

    /// Gives its report.
    fn run(&self, contender: &Contender, is_polyrail: bool, folder: &Path) -> Result<String> {
        let report = folder.join(self.report);
        fs::write(&report, "")?;
        let output = contender.command().current_dir(folder).output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed:\n{log}", self.name);
        let is_carried = log.contains("frames and received");
        ensure!(
            is_carried == is_polyrail,
            "{} ran on the wrong library",
            self.name
        );
        Ok(fs::read_to_string(report)?)
    }
}

fn after<'a>(report: &'a str, start: &str) -> Result<&'a str> {
    let rest = report.lines().find_map(|line| line.strip_prefix(start));
    rest.with_context(|| format!("no line of the report starts with {start:?}"))
}

fn number(report: &str, start: &str) -> Result<f64> {
    let first = after(report, start)?.split_whitespace().next();
    Ok(first.unwrap_or_default().parse()?)
}
