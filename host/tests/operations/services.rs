//! What a service on tokio needs: connecting, streams, fairness, errors and text.

use crate::rig::{EXACT, Fabric, LIMIT, Site, assert_same, pattern};
use polyrail::{ActiveOptions, Address, ClientOptions, Endpoint, ErrorKind, PackedKey};
use polyrail::{Permissions, Shared, Worker};
use std::io::{self, ErrorKind as Io};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tokio_stream::StreamExt;

on_fabrics!(
    [shm Shm, tcp Tcp]
    dialling_ends_with_the_servers_answer,
    an_endpoints_end_has_a_reason,
    halves_carry_much_both_ways_and_close_apart,
    a_writer_waits_for_a_reader,
    the_end_of_its_own_worker_is_no_end_of_file,
    reads_that_lose_a_race_lose_no_bytes,
    codecs_and_hyper_run_over_streams,
    listeners_and_inboxes_are_streams,
    a_receive_allocates_up_to_its_limit,
    ready_operations_let_timers_run,
    blocking_streams_have_an_end_of_file,
);

type Workers = [Worker<Shared>; 2];

fn site(fabric: Fabric) -> Site {
    // They meet over TCP either way.
    let transports = if fabric == Fabric::Shm {
        "shm,tcp"
    } else {
        "tcp"
    };
    let settings = [
        ("transports", transports),
        ("devices", "lo"),
        ("unexpected.budget", "1 MiB"),
    ];
    Site::new(fabric, &settings)
}

/// Runs a test on both kinds of runtime, as a task, which shows that all that it holds is `Send`.
fn on_tokio<F>(fabric: Fabric, test: impl Fn(Workers) -> F)
where
    F: Future<Output = anyhow::Result<()>> + Send + 'static,
{
    let (site, mut threads) = (site(fabric), tokio::runtime::Builder::new_multi_thread());
    threads.worker_threads(2);
    for mut builder in [tokio::runtime::Builder::new_current_thread(), threads] {
        builder.enable_all().build().unwrap().block_on(async {
            let workers = [(); 2].map(|()| Worker::on_tokio_with(&site.context()).unwrap());
            let ended = timeout(LIMIT, tokio::spawn(test(workers))).await;
            ended.unwrap().unwrap().unwrap();
        });
    }
}

async fn pair([client, server]: &Workers) -> io::Result<(Endpoint<Shared>, Endpoint<Shared>)> {
    let listener = server.bind("127.0.0.1:0")?;
    Ok(tokio::try_join!(
        client.dial(listener.address()),
        listener.accept()
    )?)
}

fn dialling_ends_with_the_servers_answer(fabric: Fabric) {
    on_tokio(fabric, async |[client, server]| {
        // It is bound, so that nobody else takes the port, and does not listen.
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind("127.0.0.1:0".parse()?)?;
        let closed = socket.local_addr()?;
        let error = io::Error::from(client.dial(closed).await.unwrap_err());
        assert_eq!(error.kind(), Io::ConnectionRefused, "{error}");
        let error = client.dial("no port").await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);

        let listener = server.bind(("127.0.0.1", 0))?;
        let reject = async { listener.next().await.unwrap().reject() };
        let (dialled, ()) = tokio::join!(client.dial(listener.address()), reject);
        assert_eq!(dialled.unwrap_err().kind(), ErrorKind::Rejected);

        let addresses = [closed, listener.address()];
        let (out, _back) = tokio::try_join!(client.dial(&addresses[..]), listener.accept())?;
        out.status()?;

        let moment = Duration::from_millis(20);
        assert!(
            timeout(moment, client.dial(listener.address()))
                .await
                .is_err()
        );
        let late = client.dial_blocking(listener.address(), ClientOptions::default(), moment);
        assert_eq!(io::Error::from(late.unwrap_err()).kind(), Io::TimedOut);
        Ok(())
    });
}

fn an_endpoints_end_has_a_reason(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let (out, back) = pair(&workers).await?;
        assert!(
            timeout(Duration::from_millis(5), back.closed())
                .await
                .is_err()
        );
        let (reason, closed) = tokio::join!(back.closed(), out.close());
        closed?;
        assert_eq!(
            (reason.kind(), back.closed().await),
            (ErrorKind::Closed, reason)
        );

        let (out, _back) = pair(&workers).await?;
        let (reason, ()) = tokio::join!(out.closed(), async { drop(workers) });
        assert_eq!(reason.kind(), ErrorKind::Closed);
        Ok(())
    });
}

fn halves_carry_much_both_ways_and_close_apart(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let (out, back) = pair(&workers).await?;
        let (mut reader, mut writer) = out.into_stream().into_split();
        tokio::spawn(async move {
            let (mut reader, mut writer) = back.into_stream().into_split();
            tokio::io::copy(&mut reader, &mut writer).await?;
            writer.write_all(b"after your end").await
        });
        let writing = tokio::spawn(async move {
            let (bytes, mut random) = (pattern(1, 5 << 20), fastrand::Rng::with_seed(1));
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let longest = rest.len().min([50, 5000, 900_000][random.usize(..3)]);
                let (now, later) = rest.split_at(random.usize(..=longest));
                writer.write_all(now).await.unwrap();
                rest = later;
            }
            writer.shutdown().await.unwrap();
            assert_eq!(
                writer.write(b"late").await.unwrap_err().kind(),
                Io::BrokenPipe
            );
            bytes
        });
        let mut echo = Vec::new();
        reader.read_to_end(&mut echo).await?;
        assert_same(&echo, &[&writing.await?[..], b"after your end"].concat());
        assert_eq!(reader.read(&mut [0]).await?, 0);
        Ok(())
    });
}

fn a_writer_waits_for_a_reader(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let (out, back) = pair(&workers).await?;
        let (mut out, mut written) = (out.into_stream(), 0);
        while let Ok(length) = timeout(Duration::from_millis(50), out.write(&[7; 30_000])).await {
            written += length?;
            assert!(written < 4 << 20, "it takes bytes without end");
        }
        drop(out);
        let read = tokio::io::copy(&mut back.into_stream(), &mut tokio::io::sink()).await?;
        assert_eq!(read, written as u64);
        Ok(())
    });
}

fn the_end_of_its_own_worker_is_no_end_of_file(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let (out, back) = pair(&workers).await?;
        let mut back = back.into_stream();
        out.send_stream("x").await?;
        back.read_u8().await?;
        let [_client, server] = workers;
        drop(server);
        assert_eq!(
            back.read(&mut [0]).await.unwrap_err().kind(),
            Io::BrokenPipe
        );
        Ok(())
    });
}

fn reads_that_lose_a_race_lose_no_bytes(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let (out, back) = pair(&workers).await?;
        tokio::spawn(async move {
            for byte in 0..100 {
                out.send_stream(vec![byte]).await.unwrap();
                sleep(Duration::from_millis(1)).await;
            }
        });
        let (mut got, mut tick) = (
            Vec::<u8>::new(),
            tokio::time::interval(Duration::from_millis(1)),
        );
        loop {
            tokio::select! {
                _ = tick.tick() => {}
                ended = back.receive_stream(vec![0; 64]) => match ended {
                    Ok(done) => got.extend(&done.buffer[..done.length]),
                    Err(failed) => break assert_eq!(failed.error.kind(), ErrorKind::Closed),
                }
            }
        }
        assert_eq!(got, Vec::<u8>::from_iter(0..100));
        Ok(())
    });
}

fn codecs_and_hyper_run_over_streams(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let (out, back) = pair(&workers).await?;
        let service = hyper::service::service_fn(async |request: hyper::Request<_>| {
            io::Result::Ok(hyper::Response::new(format!("this is {}\n", request.uri())))
        });
        let socket = hyper_util::rt::TokioIo::new(back.into_stream());
        let server = hyper::server::conn::http1::Builder::new().serve_connection(socket, service);
        let server = tokio::spawn(server);
        let mut out = out.into_stream();
        out.write_all(b"GET /a HTTP/1.1\r\n\r\n").await?;
        out.write_all(b"GET /b HTTP/1.1\r\nConnection: close\r\n\r\n")
            .await?;
        let lines = tokio_util::codec::FramedRead::new(out, tokio_util::codec::LinesCodec::new());
        let mut lines: Vec<String> = lines.collect::<Result<_, _>>().await?;
        lines.retain(|line| line.starts_with("HTTP") || line.starts_with("this"));
        assert_eq!(
            lines,
            [
                "HTTP/1.1 200 OK",
                "this is /a",
                "HTTP/1.1 200 OK",
                "this is /b"
            ]
        );
        Ok(server.await??)
    });
}

fn listeners_and_inboxes_are_streams(fabric: Fabric) {
    on_tokio(fabric, async |[client, server]| {
        let (mut listener, inbox) = (server.bind("127.0.0.1:0")?, server.inbox(1, 1)?);
        let out = client.connect_to(listener.address(), ClientOptions::default())?;
        let _back = server.accept(StreamExt::next(&mut listener).await.unwrap())?;
        for header in 0..3 {
            out.send_active(1, &[header], "", ActiveOptions::default())
                .await?;
        }
        let mut headers = inbox.map(|message| message.header()[0]);
        assert_eq!((&mut headers).take(3).collect::<Vec<_>>().await, [0, 1, 2]);
        let ends = tokio::join!(headers.next(), StreamExt::next(&mut listener), async {
            drop(server)
        });
        assert!(ends.0.is_none() && ends.1.is_none());
        Ok(())
    });
}

fn a_receive_allocates_up_to_its_limit(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let ((out, _back), limit) = (pair(&workers).await?, 2 << 20);
        let sends = [0, 9, limit + 1, limit].map(|length| out.send(1, pattern(1, length)));
        for send in sends {
            match workers[1].receive_vec(1, EXACT, limit).await {
                Ok(done) => assert_same(&done.buffer, &send.await?.buffer),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Truncated);
                    assert_eq!(send.await.unwrap_err().buffer.unwrap().len(), limit + 1);
                }
            }
        }
        Ok(())
    });
}

fn ready_operations_let_timers_run(fabric: Fabric) {
    on_tokio(fabric, async |workers| {
        let (out, _back) = pair(&workers).await?;
        let memory = workers[1].context().allocate(8, Permissions::READ_WRITE)?;
        let (key, start) = (
            workers[0].remote_key(&memory.key())?,
            std::time::Instant::now(),
        );
        let polling = async {
            while start.elapsed() < LIMIT {
                out.get(&key, 0, vec![0; 8]).await.unwrap();
            }
        };
        assert!(timeout(Duration::from_millis(10), polling).await.is_err());
        Ok(())
    });
}

fn blocking_streams_have_an_end_of_file(fabric: Fabric) {
    let site = site(fabric);
    let [client, server] = [(); 2].map(|()| Worker::shared(&site.context()).unwrap());
    let listener = server.bind("127.0.0.1:0").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let back = server.accept(listener.next_blocking().unwrap()).unwrap();
            let mut back = back.into_stream();
            let text = io::read_to_string(&mut back).unwrap();
            io::Write::write_all(&mut back, text.to_uppercase().as_bytes()).unwrap();
            back.shutdown_blocking().unwrap();
        });
        let out = client.dial_blocking(listener.address(), ClientOptions::default(), LIMIT);
        let mut out = out.unwrap().into_stream();
        io::Write::write_all(&mut out, b"quiet").unwrap();
        out.shutdown_blocking().unwrap();
        assert_eq!(io::read_to_string(out).unwrap(), "QUIET");
    });
}

#[test]
fn addresses_and_keys_survive_text_and_json() {
    let worker = site(Fabric::Tcp).worker();
    let memory = worker.context().allocate(8, Permissions::READ).unwrap();
    let both = (worker.address().clone(), memory.key());
    let json = serde_json::to_string(&both).unwrap();
    assert_eq!(json, format!("[\"{}\",\"{}\"]", both.0, both.1));
    assert_eq!(
        serde_json::from_str::<(Address, PackedKey)>(&json).unwrap(),
        both
    );
    let saved = format!("\u{feff} {}\r\n", both.0.to_string().to_uppercase());
    assert_eq!(saved.parse::<Address>().unwrap(), both.0);
    assert_eq!(
        worker.remote_key(&both.1).unwrap().to_string(),
        both.1.to_string()
    );
    for wrong in ["", "xy", "123", &both.1.to_string()] {
        assert_eq!(
            wrong.parse::<Address>().unwrap_err().kind(),
            ErrorKind::Malformed
        );
    }
    assert!(both.0.to_string().parse::<PackedKey>().is_err());
    assert_eq!(
        Worker::on_tokio().unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
}
