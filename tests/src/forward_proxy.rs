//! A company's proxy.

use std::{io, net::Ipv4Addr, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::authority::Authority;

const USER: &str = "staff";
const PASSWORD: &str = "hidden@word";

type Targets = Arc<Mutex<Vec<String>>>;

/// Passes on, until it is dropped, the connections of those who know its password. Whatever host they name, it dials
/// that port on 127.0.0.1.
pub struct ForwardProxy {
    scheme: &'static str,
    port: u16,
    authority: Authority,
    targets: Targets,
    _server: JoinSet<()>,
}

impl ForwardProxy {
    /// A name for this machine that is not spared from proxies, as 127.0.0.1 is. The harness's certificates hold it.
    pub const HOST: &str = "0.0.0.0";

    /// `scheme` is `http`, `https` or `socks5`.
    pub async fn start(scheme: &'static str) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free port");
        let port = listener.local_addr().expect("a bound socket").port();
        let (authority, targets, mut server) = (Authority::new(), Targets::default(), JoinSet::new());
        let (acceptor, log) = (authority.acceptor(), targets.clone());
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (acceptor, log) = (acceptor.clone(), log.clone());
                connections.spawn(async move {
                    client.set_nodelay(true)?;
                    match scheme {
                        "http" => pass_http(client, &log).await,
                        "https" => pass_http(acceptor.accept(client).await?, &log).await,
                        _ => pass_socks(client, &log).await,
                    }
                });
            }
        });
        Self { scheme, port, authority, targets, _server: server }
    }

    /// With the credentials.
    pub fn url(&self) -> String {
        format!("{}://{USER}:{}@127.0.0.1:{}", self.scheme, PASSWORD.replace('@', "%40"), self.port)
    }

    pub fn ca(&self) -> String {
        self.authority.pem()
    }

    /// Where it has been asked to connect since the last call, as `HOST:PORT`, each once.
    pub fn take_targets(&self) -> Vec<String> {
        let mut targets = std::mem::take(&mut *self.targets.lock());
        targets.sort();
        targets.dedup();
        targets
    }
}

async fn dial(target: &str, log: &Targets) -> io::Result<TcpStream> {
    log.lock().push(target.to_owned());
    let port: u16 = target.rsplit(':').next().unwrap_or_default().parse().map_err(io::Error::other)?;
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    server.set_nodelay(true).map(|()| server)
}

async fn pass_http(client: impl AsyncRead + AsyncWrite + Unpin, log: &Targets) -> io::Result<()> {
    let (mut client, mut head) = (BufReader::new(client), String::new());
    while client.read_line(&mut head).await? > "\r\n".len() {}
    let expected = format!("Basic {}", BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}")));
    let mut headers = head.lines().filter_map(|line| line.split_once(": "));
    if !headers.any(|(name, value)| name.eq_ignore_ascii_case("proxy-authorization") && value == expected) {
        client.write_all(b"HTTP/1.1 407 Proxy Authentication Required\r\ncontent-length: 0\r\n\r\n").await?;
        return client.shutdown().await;
    }
    let target = head.split(' ').nth(1).unwrap_or_default();
    let mut server = dial(target.trim_start_matches("http://").split('/').next().unwrap_or_default(), log).await?;
    if head.starts_with("CONNECT ") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    } else {
        server.write_all(head.as_bytes()).await?;
    }
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// RFC 1928 and RFC 1929.
async fn pass_socks(mut client: TcpStream, log: &Targets) -> io::Result<()> {
    const BY_PASSWORD: u8 = 2;
    const IPV4: u8 = 1;
    client.read_u8().await?;
    if !counted(&mut client).await?.contains(&BY_PASSWORD) {
        return client.write_all(&[5, 0xff]).await;
    }
    client.write_all(&[5, BY_PASSWORD]).await?;
    client.read_u8().await?;
    if [counted(&mut client).await?, counted(&mut client).await?] != [USER.as_bytes(), PASSWORD.as_bytes()] {
        return client.write_all(&[1, 1]).await;
    }
    client.write_all(&[1, 0]).await?;
    let host = match client.read_u32().await?.to_be_bytes() {
        [.., IPV4] => Ipv4Addr::from(client.read_u32().await?).to_string(),
        _ => String::from_utf8_lossy(&counted(&mut client).await?).into_owned(),
    };
    let port = client.read_u16().await?;
    let mut server = dial(&format!("{host}:{port}"), log).await?;
    client.write_all(&[5, 0, 0, IPV4, 0, 0, 0, 0, 0, 0]).await?;
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

/// Bytes after their count.
async fn counted(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}
