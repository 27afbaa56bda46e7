//! One echo service, on `TcpStream` or on `ByteStream`, between two processes of one thread each.

use anyhow::{Context, Result, ensure};
use polyrail::Worker;
use rustix::thread::{CpuSet, sched_setaffinity};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

#[derive(Clone, Copy)]
pub struct Load {
    /// Of a request, and of its answer.
    pub size: usize,
    /// The connections, and the requests in flight on each.
    pub clients: usize,
    pub depth: usize,
    pub time: Duration,
}

trait Pipe: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Pipe for T {}

fn run_on(cpu: usize, task: impl Future<Output = Result<()>>) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set)?;
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_io().build()?.block_on(task)
}

async fn answer(mut pipe: impl Pipe, size: usize) -> Result<()> {
    let mut request = vec![0; size];
    loop {
        pipe.read_exact(&mut request).await?;
        pipe.write_all(&request).await?;
    }
}

pub fn serve(kind: &str, size: usize, cpu: usize) -> Result<()> {
    // Its input ends with its client's process.
    std::thread::spawn(|| {
        _ = std::io::stdin().lines().count();
        std::process::exit(0);
    });
    run_on(cpu, async {
        if kind == "tokio" {
            let listener = TcpListener::bind("127.0.0.1:0").await?;
            println!("{}", listener.local_addr()?);
            loop {
                let (pipe, _) = listener.accept().await?;
                pipe.set_nodelay(true)?;
                tokio::spawn(answer(pipe, size));
            }
        }
        let worker = Worker::on_tokio()?;
        let listener = worker.bind("127.0.0.1:0")?;
        println!("{}", listener.address());
        loop {
            tokio::spawn(answer(listener.accept().await?.into_stream(), size));
        }
    })
}

/// Keeps requests in flight until the time is up, and counts them.
async fn ask<P: Pipe>(mut pipe: P, load: Load, end: Instant) -> Result<(P, usize)> {
    let (mut request, mut answer) = (vec![0; load.size], vec![0; load.size]);
    let (mut sent, mut answered, last) = (0, 0, load.size - 1);
    loop {
        while sent - answered < load.depth && Instant::now() < end {
            (request[0], request[last]) = (sent as u8, sent as u8);
            pipe.write_all(&request).await?;
            sent += 1;
        }
        if answered == sent {
            return Ok((pipe, answered));
        }
        pipe.read_exact(&mut answer).await?;
        ensure!(
            [answer[0], answer[last]] == [answered as u8; 2],
            "wrong data"
        );
        answered += 1;
    }
}

/// Runs once to warm up, and again for the figure.
async fn report(mut pipes: Vec<impl Pipe>, load: Load) -> Result<()> {
    let mut seconds = 0.0;
    for time in [load.time / 4, load.time] {
        let (start, mut requests) = (Instant::now(), 0);
        let tasks = pipes.drain(..).map(|pipe| ask(pipe, load, start + time));
        for ended in JoinSet::from_iter(tasks).join_all().await {
            let (pipe, count) = ended?;
            pipes.push(pipe);
            requests += count;
        }
        seconds = start.elapsed().as_secs_f64() / requests as f64;
    }
    println!("{seconds:e}");
    Ok(())
}

pub fn measure(kind: &str, load: Load, [here, there]: [usize; 2]) -> Result<()> {
    let mut server = Command::new(std::env::current_exe()?)
        .args(["serve", kind, &load.size.to_string(), &there.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut said = BufReader::new(server.stdout.take().context("no pipe")?).lines();
    let address = said.next().context("the server did not start")??;
    let result = run_on(here, async {
        if kind == "tokio" {
            let mut pipes = Vec::new();
            for _ in 0..load.clients {
                let pipe = TcpStream::connect(&address).await?;
                pipe.set_nodelay(true)?;
                pipes.push(pipe);
            }
            return report(pipes, load).await;
        }
        let (worker, mut pipes) = (Worker::on_tokio()?, Vec::new());
        for _ in 0..load.clients {
            pipes.push(worker.dial(&address).await?.into_stream());
        }
        report(pipes, load).await
    });
    server.wait()?;
    result
}
