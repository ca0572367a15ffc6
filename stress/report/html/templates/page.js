// Draws each figure from the JSON beside it, in page order, so that the top shows first.
(async () => {
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "resetScale2d", "toImage"]],
  };
  for (const source of document.querySelectorAll("script.figure")) {
    const { data, layout } = JSON.parse(source.textContent);
    await Plotly.newPlot(source.previousElementSibling, data, layout, config);
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.dataset.drawn = "all";
})();
