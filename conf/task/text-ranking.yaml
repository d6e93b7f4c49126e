_target_: runner.tasks.text_ranking.TextRanking
name: text-ranking
