//! Draws latency against the number of policies.

use std::{path::Path, time::Duration};

use anyhow::Result;
use plotters::prelude::*;

/// These stay apart for colour-blind readers.
const COLOURS: [RGBColor; 5] =
    [RGBColor(213, 94, 0), RGBColor(0, 114, 178), RGBColor(0, 158, 115), RGBColor(204, 121, 167), RGBColor(90, 90, 90)];

/// Median latencies by the number of policies.
pub(crate) struct Curve {
    pub(crate) name: String,
    pub(crate) points: Vec<(usize, Duration)>,
}

pub(crate) fn draw(path: &Path, curves: &[Curve]) -> Result<()> {
    let point = |(count, time): &(usize, Duration)| (*count as f64, time.as_secs_f64() * 1e3);
    let all = || curves.iter().flat_map(|curve| &curve.points).map(point);
    let most = all().map(|(count, _)| count).fold(1.0, f64::max);
    let (quickest, slowest) = all().fold((f64::MAX, 0.0), |(low, high), (_, time)| (time.min(low), time.max(high)));
    let area = SVGBackend::new(path, (760, 460)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("Median latency of one admission request", ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d((0.85..most * 1.2).log_scale(), (quickest / 1.5..slowest * 1.5).log_scale())?;
    let number = |value: &f64| ((value * 1e3).round() / 1e3).to_string();
    chart
        .configure_mesh()
        .x_desc("Policies")
        .y_desc("Milliseconds")
        .x_label_formatter(&number)
        .y_label_formatter(&number)
        .label_style(("sans-serif", 17))
        .bold_line_style(BLACK.mix(0.12))
        .light_line_style(TRANSPARENT)
        .draw()?;
    for (curve, colour) in curves.iter().zip(COLOURS) {
        let line = LineSeries::new(curve.points.iter().map(point), colour.filled().stroke_width(2)).point_size(3);
        let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(3));
        chart.draw_series(line)?.label(&curve.name).legend(key);
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 17)).background_style(WHITE).draw()?;
    Ok(area.present()?)
}
