/// The sum of a metric's series in a scrape, or None if it has none. `name` may end with the labels of one series.
pub fn metric_in(scrape: &str, name: &str) -> Option<f64> {
    let series = scrape.lines().filter_map(|line| line.strip_prefix(name)).filter(|rest| rest.starts_with([' ', '{']));
    series.filter_map(|rest| rest.rsplit(' ').next()?.parse().ok()).reduce(|sum: f64, value| sum + value)
}
