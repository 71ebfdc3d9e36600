from watchnext.testing import CheckContract, FeatureExtractorContract, RetrieverContract


class TestMostLiked(RetrieverContract):
    name = "most_liked"


class TestTagCount(FeatureExtractorContract):
    name = "tag_count"


class TestTopVideoShare(CheckContract):
    name = "top_video_share"
